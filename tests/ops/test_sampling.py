import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.ops.sampling import SampleTokens

SIZES = [(1, 1), (33, 5), (512, 128), (2048, 1024), (2049, 1), (2049, 2049), (32768, 8192)]
SIZES += [(131072, 1), (131072, 131072), (2**19, 1000), (7, 0)]


def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("num_tokens", "keep"), SIZES)
def test_sort_is_right_for_distinct_repeated_and_stray_values(run, num_tokens, keep):
    distinct = rng().permutation(num_tokens)[:keep]
    indices = np.stack(
        [
            distinct,
            rng().integers(num_tokens, size=keep),
            np.full(keep, num_tokens - 1),
            np.where(np.arange(keep) == keep // 2, num_tokens, distinct),
            np.where(distinct % 3, distinct, -1),
            rng().integers(-(2**31), 2**31, size=keep),
        ]
    )
    got = run(jk.sort_tokens, indices, num_tokens)
    assert got.dtype == np.int32
    assert_array_equal(got, np.sort(indices))


def test_sort_small_cases(run):
    assert_array_equal(run(jk.sort_tokens, [5, 5, 0, 3], 6), [0, 3, 5, 5])
    assert_array_equal(run(jk.sort_tokens, [-1, 9, 2], 4), [-1, 2, 9])
    assert_array_equal(run(jk.sort_tokens, [2**31 - 1, 0, -(2**31)], 4), [-(2**31), 0, 2**31 - 1])
    assert_array_equal(run(jk.sort_tokens, np.arange(5000) % 2, 2), np.arange(5000) // 2500)


def test_sort_of_a_wide_constant_under_jit():
    indices = jax.numpy.array([3, 1, 2], np.uint32)
    assert_array_equal(jax.jit(lambda: jk.sort_tokens(indices, 4))(), [1, 2, 3])


def test_sort_refuses_values_that_int32_cannot_hold():
    with pytest.raises(ValueError, match="indices must fit in int32"):
        jk.sort_tokens(np.array([2**40, 3]), 4)


@pytest.mark.parametrize(("num_tokens", "keep"), SIZES)
def test_sample_keeps_the_lowest_tickets(run, num_tokens, keep):
    key = jax.random.key(num_tokens)
    tickets = np.asarray(jax.random.bits(key, (2, 2, num_tokens)))
    expected = np.sort(np.argsort(tickets, kind="stable")[..., :keep])
    got = run(jk.sample_tokens, key, (2, 2), num_tokens, keep)
    assert got.dtype == np.int32
    assert_array_equal(got, expected)


@pytest.mark.parametrize("num_tokens", [100, 70000])
@pytest.mark.parametrize("lowest", [0, 2**32 - 3])
def test_of_equal_tickets_the_earlier_wins(run, num_tokens, lowest):
    tickets = (lowest + rng().integers(3, size=(4, num_tokens))).astype(np.uint32)

    def select(keep, implementation):
        return SampleTokens(jax.numpy.asarray(tickets), keep).bind(implementation)["out"]

    for keep in (1, num_tokens // 2, num_tokens - 1):
        assert_array_equal(run(select, keep), np.sort(np.argsort(tickets, kind="stable")[:, :keep]))


def test_every_subset_is_equally_likely(run):
    subsets = np.asarray(run(jk.sample_tokens, jax.random.key(0), 20000, 6, 3))
    counts = np.unique(subsets, axis=0, return_counts=True)[1]
    assert len(counts) == 20
    assert ((counts - 1000) ** 2 / 1000).sum() < 43.8  # Chi-squared, 19 degrees, p = 0.001.


def test_sample_under_vmap_and_with_a_raw_key(run):
    keys = jax.random.split(jax.random.PRNGKey(0), 3)

    def mapped(implementation):
        return jax.vmap(lambda k: jk.sample_tokens(k, (), 50, 9, implementation=implementation))(
            keys
        )

    assert_array_equal(run(mapped), [run(jk.sample_tokens, key, (), 50, 9) for key in keys])


@pytest.mark.parametrize(
    ("name", "value"),
    [("key", 0), ("shape", (2, -1)), ("shape", 1.5), ("num_tokens", 0), ("keep", 9), ("keep", -1)],
)
def test_sample_names_a_wrong_argument(name, value):
    right = {"key": jax.random.key(0), "shape": (2,), "num_tokens": 8, "keep": 4}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        jk.sample_tokens(**right | {name: value})
