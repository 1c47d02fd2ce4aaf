import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests.oracles import BF16, F32, FP8, gathered_and_scattered, normal

TOKENS = [
    ((), np.int32),
    ((), bool),
    ((3,), BF16),
    ((2,), F32),
    ((5,), FP8),
    ((2, 64), BF16),
    ((9000,), F32),
    ((0,), F32),
]


def random_bits(seed, shape, dtype):
    """Any bit pattern, with every kind of NaN."""
    rng = np.random.default_rng(seed)
    if dtype is bool:
        return rng.random(shape) < 0.5
    return rng.integers(256, size=(*shape, np.dtype(dtype).itemsize), dtype=np.uint8).view(dtype)[
        ..., 0
    ]


def wild_indices(batch, length, keep):
    indices = np.random.default_rng(0).integers(-2, length + 2, size=(*batch, keep))
    indices[..., 1:3] = -(2**31), 2**31 - 1
    return indices


def assert_same_values(got, expected):
    assert got.dtype == expected.dtype
    assert_array_equal(np.asarray(got).astype(np.float64), expected.astype(np.float64))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(("token", "dtype"), TOKENS)
@pytest.mark.parametrize(("batch", "keep"), [((), 50), ((3,), 32), ((2, 2), 33), ((12,), 11)])
def test_gather_and_scatter_as_a_loop(run, token, dtype, batch, keep):
    x, indices = random_bits(0, (*batch, 37, *token), dtype), wild_indices(batch, 37, keep)
    part = random_bits(1, (*batch, keep, *token), dtype)
    gathered, scattered = gathered_and_scattered(x, part, indices)
    assert_same_values(run(jk.gather_tokens, x, indices), gathered)
    assert_same_values(run(jk.scatter_tokens, x, part, indices), scattered)


@pytest.mark.parametrize(("length", "keep"), [(2049, 1), (131072, 131072), (5, 0)])
def test_scatter_undoes_gather(run, length, keep):
    x = normal("x", 2, length, 4).astype(F32)
    indices = np.stack([np.random.default_rng(seed).permutation(length)[:keep] for seed in (0, 1)])
    part = run(jk.gather_tokens, x, indices)
    assert_array_equal(part, np.take_along_axis(x, indices[..., None], 1))
    np.put_along_axis(cleared := x.copy(), indices[..., None], 0, 1)
    assert_array_equal(run(jk.scatter_tokens, cleared, part, indices), x)


def test_empty_sequences(run):
    x, indices = np.ones((2, 0, 4), F32), np.zeros((2, 3), int)
    assert_array_equal(run(jk.gather_tokens, x, indices), np.zeros((2, 3, 4)))
    assert run(jk.scatter_tokens, x, np.ones((2, 3, 4), F32), indices).shape == x.shape


def test_a_wide_index_does_not_wrap(run):
    assert_array_equal(run(jk.gather_tokens, [7, 8], np.array([2**32 + 1, 1])), [0, 8])


def test_scatter_leaves_its_input_alone(run):
    x = jnp.zeros((1, 4))
    assert_array_equal(run(jk.scatter_tokens, x, jnp.ones((1, 1)), [[2]]), [[0, 0, 1, 0]])
    assert not x.any()


def test_scatter_of_a_donated_array_into_itself(run):
    def reverse(x, implementation):
        return jk.scatter_tokens(x, x, jnp.arange(len(x))[::-1], implementation=implementation)

    values = normal("x", 20000, 256).astype(F32)
    jitted = jax.jit(reverse, static_argnames="implementation", donate_argnums=0)
    assert_array_equal(run(jitted, jnp.asarray(values)), values[::-1])


def test_gradients(run):
    def pulled_back(implementation):
        x, part, indices = jnp.ones(4), jnp.ones(5), np.array([2, 0, 2, -1, 4])
        options = {"indices": indices, "implementation": implementation}
        _, of_gather = jax.vjp(lambda x: jk.gather_tokens(x, **options), x)
        _, of_scatter = jax.vjp(lambda *both: jk.scatter_tokens(*both, **options), x, part)
        return *of_gather(jnp.arange(1.0, 6)), *of_scatter(jnp.arange(1.0, 5))

    gathered_x, scattered_x, scattered_part = run(pulled_back)
    assert_array_equal(gathered_x, [2, 0, 4, 0])
    assert_array_equal(scattered_x, [0, 2, 0, 4])
    assert_array_equal(scattered_part, [0, 1, 3, 0, 0])
