"""An eager call runs under `jit`, which must not show in what it returns or refuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern import checks
from tests.examples import NAMES, examples
from tests.oracles import INT8

TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def checked(monkeypatch):
    """The names of the arguments that are checked from here on."""
    names = []
    for function in ("array", "wide_integers"):
        real = getattr(checks, function)
        monkeypatch.setattr(checks, function, lambda n, x, real=real: names.append(n) or real(n, x))
    return names


@pytest.mark.parametrize("name", NAMES)
def test_a_second_call_checks_nothing_again(name, checked):
    example = examples()[name]
    jax.clear_caches()
    checked.clear()
    example(example.batched, example.shared)
    assert checked
    checked.clear()
    example(example.batched, example.shared)
    assert not checked


def test_a_second_call_of_blocks_checks_nothing_again(checked):
    block, x = jk.Block.init(jax.random.key(0), 16, 2, 32), np.ones((2, 3, 16), np.float32)
    for _ in range(2):
        checked.clear()
        jk.transformer_stack([block, block], x, lengths=np.array([3, 1]))
    assert not checked


def test_a_new_scale_offset_or_length_is_not_traced_again(checked):
    for value in (1, 2):
        checked.clear()
        q = jk.quantize(TABLE, jk.Format(INT8, scale=value / 2), lengths=value)
        rows = jk.embedding_lookup(TABLE, np.array([2]), offset=value)
        assert_array_equal(q.qvalue[0], [0, 2 // value])
        assert_array_equal(rows[0], TABLE[2 - value])
    assert not checked


def test_a_static_scale_is_sent_to_the_device_once():
    x, fmt = jnp.asarray(TABLE), jk.Format(INT8, scale=0.25)
    jk.quantize(x, fmt).scale.delete()
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        q = jk.quantize(x, fmt)
    assert_array_equal(q.qvalue, 4 * TABLE)


def test_a_static_scale_follows_the_array_to_any_device():
    fmt = jk.Format(INT8, scale=0.125)
    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[2:])
    with jax.set_mesh(mesh):
        assert_array_equal(
            jk.quantize(jax.device_put(TABLE, jax.P("batch")), fmt).qvalue, 8 * TABLE
        )
    for device in jax.devices("cpu"):
        q = jk.quantize(jax.device_put(TABLE, device), fmt)
        assert q.scale.devices() == {device}
        with jax.transfer_guard_device_to_device("disallow"):
            jk.quantize(jax.device_put(TABLE, device), fmt)
        assert_array_equal(q.qvalue, 8 * TABLE)


def test_an_option_that_equals_an_earlier_one_is_still_checked():
    jk.layer_norm(TABLE, TABLE[0], rms=True)
    with pytest.raises(TypeError, match="rms must be True or False"):
        jk.layer_norm(TABLE, TABLE[0], rms=1)


def test_an_argument_given_twice_is_refused():
    with pytest.raises(TypeError, match="multiple values"):
        jk.quantize(TABLE, INT8, x=TABLE)


def test_an_array_of_another_library_is_read_on_each_call():
    class Tensor:
        """Like PyTorch's, it can be both hashed and changed."""

        def __jax_array__(self):
            return jnp.asarray(self.values)

    table = Tensor()
    for table.values in (TABLE, -TABLE):
        assert_array_equal(jk.embedding_lookup(table, np.array([1])), table.values[1:2])


def test_an_option_may_be_an_array():
    expected = jk.layer_norm(TABLE, TABLE[1], epsilon=0.5)
    assert_array_equal(jk.layer_norm(TABLE, TABLE[1], epsilon=jnp.float32(0.5)), expected)


@pytest.mark.parametrize("rest", [{}, {"offset": jnp.uint32(0)}])
def test_a_numpy_buffer_may_be_reused_at_once(rest):
    def aligned(shape, dtype):
        """On a CPU, JAX reads such a buffer in place."""
        raw = np.zeros(4 * math.prod(shape) + 64, np.uint8)
        return raw[-raw.ctypes.data % 64 :][: 4 * math.prod(shape)].view(dtype).reshape(shape)

    table, ids, results = aligned((20, 512), np.float32), aligned((2048,), np.int32), []
    for turn in range(20):
        table[:], ids[:] = np.arange(20)[:, None] + 100 * turn, turn
        results.append(jk.embedding_lookup(table, ids, **rest))
    assert [np.unique(rows).tolist() for rows in results] == [[101 * turn] for turn in range(20)]


def test_the_entries_of_a_tuple_are_still_checked():
    jk.sample_tokens(jax.random.key(0), (2,), 4, 1)
    with pytest.raises(TypeError, match="shape must be a Python int"):
        jk.sample_tokens(jax.random.key(0), (2.0,), 4, 1)


def test_a_wide_integer_scale_does_not_wrap():
    q = jk.quantize(TABLE * 2**32, jk.Format(INT8, scale=np.int64(2**32)))
    assert_array_equal(q.qvalue, TABLE)


def test_masked_ids():
    assert_array_equal(jk.embedding_lookup(TABLE, np.ma.array([1, 3])), TABLE[1::2])
