import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests.oracles import BF16, F32, KINDS, assert_rounded, exact, normal, stored


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [33, 768])
def test_lookup(run, kind, width):
    table = stored(normal("table", 50, width), kind)
    ids = np.random.default_rng(0).integers(50, size=(3, 7))
    out = run(jk.embedding_lookup, table, ids)
    assert out.dtype == (BF16 if isinstance(table, jk.QArray) else table.dtype)
    assert_rounded(out, exact(table)[ids], slack=1e-6)


@pytest.mark.parametrize("offset", [0, 100, -3, 2**31 - 5])
def test_ids_outside_the_table_give_zeros(run, offset):
    table = stored(normal("table", 10, 16), "f32")
    ids = np.array(
        [-1, offset - 1, offset, offset + 3, min(offset + 10, 2**31 - 1), -(2**31), 2**31 - 1]
    )
    row = ids - offset
    expected = np.where(((row >= 0) & (row < 10))[:, None], exact(table)[row.clip(0, 9)], 0)
    assert_array_equal(run(jk.embedding_lookup, table, ids, offset=jnp.int32(offset)), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int64])
def test_id_dtypes(run, dtype):
    table = stored(normal("table", 300, 8), "f32")
    ids = np.array([0, 255, 7], dtype)
    assert_array_equal(run(jk.embedding_lookup, table, ids), exact(table)[ids])


@pytest.mark.parametrize("x64", [False, True])
def test_a_wide_id_does_not_wrap(x64):
    with jax.enable_x64(x64):
        ids = np.array([2**32 + 5, 5])
        out = jk.embedding_lookup(np.ones((10, 8), F32), jnp.asarray(ids) if x64 else ids)
        high = jk.embedding_lookup(np.ones((10, 8), F32), ids, offset=2**31 - 2)
    assert_array_equal(out[:, 0], [0, 1])
    assert not high.any()


def test_scalar_and_empty_ids(run):
    table = stored(normal("table", 4, 8), "bf16")
    assert_array_equal(exact(run(jk.embedding_lookup, table, 2)), exact(table)[2])
    assert run(jk.embedding_lookup, table, np.zeros((0, 3), int)).shape == (0, 3, 8)


def test_an_int4_table_in_groups():
    table = jk.quantize(normal("table", 9, 40), jk.Format(jnp.int4, group_size=16, symmetric=False))
    assert_rounded(jk.embedding_lookup(table, [8, 0], dtype=F32), exact(table)[[8, 0]])


def test_a_table_split_over_devices():
    table, ids = normal("table", 52, 8).astype(F32), np.array([0, 12, 13, 51, 52, -1])
    split = jax.shard_map(
        lambda table, ids: jk.embedding_lookup(table, ids, axis_name="rows"),
        mesh=Mesh(jax.devices("cpu"), "rows"),
        in_specs=(P("rows"), P()),
        out_specs=P(),
    )
    assert_array_equal(jax.jit(split)(table, ids), jk.embedding_lookup(table, ids))


def test_the_gradient_adds_up_in_float32():
    def loss(table):
        return jk.embedding_lookup(table, np.ones(1000, int), dtype=F32).sum()

    assert_array_equal(exact(jax.grad(loss)(jnp.ones((2, 8), BF16)))[:, 0], [0, 1000])
