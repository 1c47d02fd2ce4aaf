"""The gradients of the embedding and of the token ops."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests.oracles import BF16, F32, assert_rounded, exact, normal, stored


def summed(cotangent, ids, rows):
    sums, present = np.zeros((rows, *cotangent.shape[ids.ndim :])), (ids >= 0) & (ids < rows)
    np.add.at(sums, ids[present], exact(cotangent)[present])
    return sums


@jax.jit(static_argnames=("rows", "dtype", "implementation"))
def table_gradient(cotangent, ids, rows, dtype=None, offset=0, implementation=None):
    def look_up(table):
        options = {"offset": offset, "dtype": cotangent.dtype, "implementation": implementation}
        return jk.embedding_lookup(table, ids, **options)

    table = np.zeros((rows, cotangent.shape[-1]), dtype or cotangent.dtype)
    return jax.vjp(look_up, table)[1](cotangent)[0]


RANDOM = np.random.default_rng(0)
IDS = {
    "uniform": RANDOM.integers(-5, 310, (3, 700)),
    "zipf": RANDOM.zipf(1.3, 20011) - 1,
    "equal": np.full(1300, 7),
    "stretches": np.repeat(np.arange(10), [16, 15, 1, 17, 207, 256, 31, 529, 32, 1]),
    "absent": np.full(300, -1),
    "one": np.array(299),
}


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize(("kind", "width"), [("bf16", 264), ("f16", 13), ("f32", 8)])
def test_whole_numbers_add_up_exactly(run, ids, kind, width):
    ids = IDS[ids]
    cotangent = stored(np.asarray(np.rint(normal("c", *ids.shape, width, deviation=3))), kind)
    assert_array_equal(run(table_gradient, cotangent, ids, 300, F32), summed(cotangent, ids, 300))


@pytest.mark.parametrize("kind", ["bf16", "f16"])
def test_the_sum_is_rounded_once(run, kind):
    ids = IDS["zipf"][:5000]
    cotangent = stored(normal("c", len(ids), 768), kind)
    got = run(table_gradient, cotangent, ids, 90, offset=np.int32(1))
    assert_rounded(got, summed(cotangent, ids - 1, 90), slack=2e-4)


def test_every_run_gives_the_same_bits(gpu):
    cotangent = stored(normal("c", len(IDS["zipf"]), 256), "f32")
    first, *others = (table_gradient(cotangent, IDS["zipf"], 5000) for _ in range(10))
    for other in others:
        assert_array_equal(other, first)


def test_nan_stays_in_its_row(run):
    cotangent = np.where(np.arange(4)[:, None] % 2, np.nan, np.ones((4, 8))).astype(BF16)
    got = run(table_gradient, cotangent, np.array([0, 1, 2, -1]), 4)
    assert_array_equal(exact(got)[:, 0], [1, np.nan, 1, 0])


@pytest.mark.parametrize("token", [(), (3, 40)])
def test_gather_and_scatter_with_repeated_and_absent_indices(run, token):
    indices = np.random.default_rng(0).integers(-2, 53, (2, 3, 40))
    x = stored(normal("x", 2, 3, 50, *token), "bf16")
    part = stored(normal("part", 2, 3, 40, *token), "bf16")

    @jax.jit(static_argnames="implementation")
    def gradients(x, part, implementation):
        options = {"indices": indices, "implementation": implementation}
        of_gather = jax.vjp(lambda x: jk.gather_tokens(x, **options), x)[1](part)
        return *of_gather, *jax.vjp(lambda *both: jk.scatter_tokens(*both, **options), x, part)[1](
            x
        )

    gathered, kept, scattered = run(gradients, x, part)
    for at in np.ndindex(2, 3):
        assert_rounded(gathered[at], summed(part[at], indices[at], 50))
        expected_x, expected_part = exact(x[at]), np.zeros((40, *token))
        for i, index in reversed(list(enumerate(indices[at]))):
            if 0 <= index < 50:
                expected_part[i], expected_x[index] = expected_x[index], 0
        assert_array_equal(exact(kept[at]), expected_x)
        assert_array_equal(exact(scattered[at]), expected_part)
