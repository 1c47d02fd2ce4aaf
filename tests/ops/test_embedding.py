import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests.oracles import (
    BF16,
    F32,
    KINDS,
    assert_rounded,
    exact,
    grouped,
    in_groups,
    normal,
    stored,
)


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
def test_a_wide_id_does_not_wrap(run, x64):
    with jax.enable_x64(x64):
        ids = np.array([2**32 + 5, 5])
        out = run(jk.embedding_lookup, np.ones((10, 8), F32), jnp.asarray(ids) if x64 else ids)
        high = run(jk.embedding_lookup, np.ones((10, 8), F32), ids, offset=2**31 - 2)
    assert_array_equal(out[:, 0], [0, 1])
    assert not high.any()


def test_scalar_and_empty_ids(run):
    table = stored(normal("table", 4, 8), "bf16")
    assert_array_equal(exact(run(jk.embedding_lookup, table, 2)), exact(table)[2])
    assert run(jk.embedding_lookup, table, np.zeros((0, 3), int)).shape == (0, 3, 8)


@pytest.mark.parametrize("grid", ["int4", "int4-asymmetric", "int8-asymmetric", "fp8"])
@pytest.mark.parametrize(("width", "group_size"), [(40, 16), (33, None), (77, 10), (9000, 128)])
def test_a_table_in_groups(run, grid, width, group_size):
    table = in_groups(normal("table", 9, width), grouped(grid, group_size))
    ids = np.array([8, 0, 3, 9, 5])
    expected = np.pad(exact(table), [(0, 1), (0, 0)])[ids]
    assert_rounded(run(jk.embedding_lookup, table, ids, dtype=F32), expected, slack=1e-6)


def test_a_traced_offset_compiles_once(run):
    traces = []

    @functools.partial(jax.jit, static_argnames="implementation")
    def f(table, offset, implementation):
        traces.append(offset)
        return jk.embedding_lookup(table, 7, offset=offset, implementation=implementation)

    table = stored(normal("table", 4, 8), "f32")
    assert_array_equal([run(f, table, offset) for offset in (5, 7)], exact(table)[[2, 0]])
    assert len(traces) == 1


VOCABULARY = np.array([0, 12564, 12565, 37695, 50256, 50260, -1])


def padded_table():
    return np.pad(normal("table", 50257, 8).astype(F32), [(0, 3), (0, 0)])


def test_a_vocabulary_split_four_ways(run):
    shards = np.split(padded_table(), 4)
    parts = [
        run(jk.embedding_lookup, shard, VOCABULARY, offset=i * len(shard))
        for i, shard in enumerate(shards)
    ]
    assert_array_equal(sum(parts), run(jk.embedding_lookup, padded_table()[:50257], VOCABULARY))


def test_a_table_split_over_devices():
    split = jax.shard_map(
        lambda table, ids: jk.embedding_lookup(table, ids, axis_name="rows"),
        mesh=Mesh(jax.devices("cpu"), "rows"),
        in_specs=(P("rows"), P()),
        out_specs=P(),
    )
    got = jax.jit(split)(padded_table(), VOCABULARY)
    assert_array_equal(got, jk.embedding_lookup(padded_table()[:50257], VOCABULARY))


def test_the_gradient_adds_up_in_float32():
    def loss(table):
        return jk.embedding_lookup(table, np.ones(1000, int), dtype=F32).sum()

    assert_array_equal(exact(jax.grad(loss)(jnp.ones((2, 8), BF16)))[:, 0], [0, 1000])
