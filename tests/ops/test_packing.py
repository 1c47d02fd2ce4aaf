"""`pack_tokens`, and attention on what it packs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests import oracles
from tests.ops import matmuls
from tests.ops.attention_paths import run_on
from tests.oracles import exact, format_of, normal, relative_error, stored

TOLERANCE = 0.006


def masks(*shape):
    """Sequences of every density, among them empty and whole ones, with holes anywhere."""
    rng = np.random.default_rng(shape)
    return rng.random(shape) < rng.uniform(-0.1, 1.1, (*shape[:-1], 1))


def assert_packs(packing, real):
    places, tokens, count, starts, lengths, tiles = jax.device_get(jax.tree.leaves(packing))
    assert count == real.sum()
    assert_array_equal(lengths, real.sum(-1))
    assert_array_equal(places, np.where(real, starts[:, None] + real.cumsum(-1) - 1, -1))
    assert_array_equal(np.sort(places[real]), np.arange(count))
    assert_array_equal(tokens[places[real]], np.flatnonzero(real))
    assert (tokens[count:] == -1).all()
    bounds = tiles[1:]
    assert bounds[0] == 0 and (bounds[tiles[0] :] == count).all()
    assert set(bounds) <= {*starts, int(count)}
    assert np.diff(bounds).min() >= 0 and np.diff(bounds).max() <= max(real.shape[1], 128)


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (300, 1), (1, 1000), (3, 33), (129, 128), (70, 300), (5000, 7), (9000, 65), (3, 9001)],
)
@pytest.mark.parametrize(
    "pattern", [masks, lambda *s: np.ones(s, bool), lambda *s: np.zeros(s, bool)]
)
def test_every_real_token_gets_a_row(run, shape, pattern):
    real = pattern(*shape)
    assert_packs(run(jk.pack_tokens, real), real)


def test_leading_dimensions_are_matrices_of_their_own(run):
    real = masks(2, 3, 150, 9)
    packing = run(jk.pack_tokens, real)
    for index in np.ndindex(2, 3):
        assert_packs(jax.tree.map(lambda leaf, index=index: leaf[index], packing), real[index])
    x = normal("x", *real.shape, 2).astype(np.float32)
    assert_array_equal(packing.unpack(packing.pack(x)), x * real[..., None])


def test_the_kernel_fills_its_tiles(gpu):
    real = np.arange(128) < np.random.default_rng(0).integers(32, 129, (1024, 1))
    assert jk.pack_tokens(real, implementation="cuda").tiles[0] * 128 < 1.15 * real.sum()


def attend(x, weight, bias, real, *, heads=2, packer=None, implementation, **options):
    packing = jk.pack_tokens(real, implementation=packer or implementation)
    out = jk.multihead_attention(
        jax.tree.map(packing.pack, x),
        weight,
        bias,
        num_heads=heads,
        packing=packing,
        fast_accumulation=True,
        implementation=implementation,
        **options,
    )
    return packing.unpack(jk.dequantize(out) if isinstance(out, jk.QArray) else out)


def expected(x, weight, bias, real, heads=2, is_causal=False):
    allowed = real[..., None, :, None] & real[..., None, None, :]
    if is_causal:
        allowed = allowed & np.tri(real.shape[-1], dtype=bool)
    return oracles.multihead_attention(x, weight, bias, heads, allowed=allowed)


@pytest.fixture(params=["xla", "portable", "hopper", "fused", "fused-pairs"])
def run_path(request, monkeypatch):
    return run_on(request, monkeypatch, request.param)


@pytest.mark.parametrize(
    ("tokens", "kind", "heads", "is_causal"),
    [
        ((1, 1), "bf16", 2, False),
        ((300, 128), "fp8", 2, False),
        ((301, 7), "int8", 4, True),
        ((41, 100), "f16", 4, False),
        ((9, 300), "bf16", 2, True),
        ((5, 257), "fp8", 1, False),
        ((2, 6, 40), "bf16", 2, False),
    ],
)
def test_attention_against_float64(run_path, tokens, kind, heads, is_causal):
    inputs = *matmuls.operands(kind, tokens, 64, 384), masks(*tokens) | (tokens == (1, 1))
    got = run_path(attend, *inputs, heads=heads, is_causal=is_causal)
    assert relative_error(got, expected(*inputs, heads, is_causal)) < TOLERANCE


@pytest.mark.parametrize("tokens", [(41, 100), (3, 2100)])
def test_attention_takes_the_order_of_the_fallback(run_path, tokens):
    inputs = *matmuls.operands("bf16", tokens, 64, 384), masks(*tokens)
    assert relative_error(run_path(attend, *inputs, packer="xla"), expected(*inputs)) < TOLERANCE


@pytest.mark.parametrize("precision", ["float32", "tensorfloat32"])
def test_attention_in_float32(run, precision):
    inputs = *matmuls.operands("f32", (5, 200), 64, 384), masks(5, 200)
    with jax.default_matmul_precision(precision):
        error = relative_error(run(attend, *inputs), expected(*inputs))
    assert error < (1e-5 if precision == "float32" else 2e-3)


@pytest.mark.parametrize(("out", "tolerance"), [("int8", 0.012), ("fp8-static", 0.035)])
def test_out_formats(run_path, out, tolerance):
    inputs = *matmuls.operands("bf16", (9, 50), 64, 384), masks(9, 50)
    got = run_path(attend, *inputs, out_format=format_of(out))
    assert relative_error(got, expected(*inputs)) < tolerance


@pytest.mark.parametrize("length", [40, 200])
def test_nan_in_other_rows_changes_no_bit(run_path, length):
    x, weight, bias = matmuls.operands("bf16", (20, length), 64, 384)
    real = masks(20, length)
    clean = real & (np.arange(20) % 3 == 0)[:, None]

    def f(x, dirt, implementation):
        packing = jk.pack_tokens(real, implementation=implementation)
        x = jnp.where(packing.pack(clean)[:, None], packing.pack(x), dirt)
        options = {"num_heads": 2, "packing": packing, "implementation": implementation}
        return packing.unpack(jk.multihead_attention(x, weight, bias, **options))

    before, after = (exact(run_path(f, x, stored(np.array(d), "bf16"))) for d in (1, np.nan))
    assert np.isfinite(after[clean]).all()
    assert_array_equal(after[clean], before[clean])


@pytest.mark.parametrize("wrong", [-(2**31), -1, 127, 2**31 - 1])
def test_a_wrong_packing_stays_in_bounds(run_path, wrong):
    x, weight, bias = matmuls.operands("bf16", 12 * 50, 64, 384)
    good = jk.pack_tokens(masks(12, 50))

    def f(packing, implementation):
        options = {"num_heads": 2, "packing": packing, "implementation": implementation}
        return good.unpack(jk.multihead_attention(x, weight, bias, **options))

    first = exact(run_path(f, good))
    fields = {name: leaf.at[::2].set(wrong) for name, leaf in vars(good).items() if leaf.ndim}
    jax.block_until_ready(run_path(f, dataclasses.replace(good, **fields)))
    assert_array_equal(exact(run_path(f, good)), first)


def test_the_gradient_is_that_of_a_mask():
    x, weight, bias = matmuls.operands("f32", (4, 9), 16, 48)
    real = masks(4, 9)

    def masked(x, weight):
        out = jk.multihead_attention(x, weight, bias, num_heads=2, mask=real[:, None, None])
        return jnp.sin(out * real[..., None]).sum()

    def packed(x, weight):
        return jnp.sin(attend(x, weight, bias, real, implementation=None)).sum()

    got, want = (jax.jit(jax.grad(f, (0, 1)))(x, weight) for f in (packed, masked))
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"lengths": 3}, 12, "packing must come without"),
        ({"mask": np.ones((1, 1, 12), bool)}, 12, "packing must come without"),
        ({"packing": np.ones((3, 4), bool)}, 12, "packing must come from pack_tokens"),
        ({}, 11, r"x must have shape \(12, 8\)"),
    ],
)
def test_arguments_that_do_not_fit_a_packing(options, rows, message):
    options = {"packing": jk.pack_tokens(np.ones((3, 4), bool))} | options
    with pytest.raises((TypeError, ValueError), match=message):
        jk.multihead_attention(jnp.ones((rows, 8)), jnp.ones((24, 8)), num_heads=2, **options)
