"""Inputs, and float64 NumPy versions of the ops that share no code with the library."""

import math
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxkern as jk

F32, BF16, F16, INT8, FP8 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8, jnp.float8_e4m3fn
INT4 = jnp.int4
# The largest relative error of rounding to nearest, and the smallest step.
ROUNDING = {
    np.dtype(F32): (2**-24, 0),
    np.dtype(BF16): (2**-8, 0),
    np.dtype(F16): (2**-11, 2**-24),
    np.dtype(FP8): (2**-4, 2**-9),
    np.dtype(INT8): (0, 1),
    np.dtype(INT4): (0, 1),
}
# Every kind of operand that all kernels read, and of result that they all write.
KINDS = ["bf16", "f16", "f32", "int8", "fp8", "int8-static", "fp8-static"]
GRIDS = {
    "int8": {"dtype": INT8},
    "fp8": {"dtype": FP8},
    "int4": {"dtype": INT4},
    "int8-asymmetric": {"dtype": INT8, "symmetric": False},
    "int4-asymmetric": {"dtype": INT4, "symmetric": False},
    "int4-full": {"dtype": INT4, "full_range": True},
    "int8-asymmetric-full": {"dtype": INT8, "symmetric": False, "full_range": True},
}
_DTYPES = {"bf16": BF16, "f16": F16, "f32": F32, "int8": INT8, "fp8": FP8}


def recorded():
    """Inputs, and what TensorRT's and DeepSpeed's kernels returned for them."""
    return np.load(Path(__file__).parent / "ops" / "original_kernels.npz")


def normal(name, *shape, deviation=1.0):
    return deviation * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)


def stored(values, kind):
    """`values` as a float array or a QArray."""
    dtype = _DTYPES[kind.removesuffix("-static")]
    if dtype not in (INT8, FP8):
        return jnp.asarray(values.astype(dtype))
    axis = None if kind.endswith("static") else -1
    scale = np.abs(values).max(axis, keepdims=True, initial=1e-3) / (127 if dtype == INT8 else 448)
    codes = np.rint(values / scale) if dtype == INT8 else values / scale
    return jk.QArray(codes.astype(dtype), scale.astype(np.float32))


def format_of(kind, largest=8.0):
    dtype = _DTYPES[kind.removesuffix("-static")]
    if kind.endswith("static"):
        return jk.Format(dtype, scale=largest / (127 if dtype == INT8 else 448))
    return dtype


def grouped(grid_name, group_size=None):
    return jk.Format(**GRIDS[grid_name], group_size=group_size)


def _per_value(q, term):
    term = np.asarray(term, np.float64)
    if term.shape[-1] == 1:
        return term
    return np.repeat(term, q.group_size, -1)[..., : q.shape[-1]]


def grid(x, fmt):
    """The scale and the offset that `fmt` measures on `x`."""
    size = fmt.group_size or x.shape[-1]
    starts = np.arange(0, x.shape[-1], size)
    low, high = np.minimum.reduceat(x, starts, -1), np.maximum.reduceat(x, starts, -1)
    half = {np.dtype(INT8): 128, np.dtype(INT4): 8, np.dtype(FP8): 449}[fmt.dtype]
    if fmt.symmetric:
        absmax = np.maximum(-low, high)
        return np.where(absmax == 0, 1, absmax / (half - 1 + fmt.full_range)), None
    scale = (high - low) / (2 * half - 1 + fmt.full_range)
    offset = (high + low) / 2 if fmt.full_range else low + half * scale
    return np.where(high == low, 1, scale), offset


def in_groups(values, fmt):
    """`values` as a QArray in a measured format."""
    scale, offset = grid(values, fmt)
    q = jk.QArray(np.zeros(values.shape, fmt.dtype), scale, offset, fmt.group_size)
    codes = (values - (0 if offset is None else _per_value(q, offset))) / _per_value(q, scale)
    codes = codes if fmt.dtype == FP8 else np.rint(codes).astype(np.int8)
    return jk.QArray(codes.astype(fmt.dtype), scale, offset, fmt.group_size)


def exact(x):
    if not isinstance(x, jk.QArray):
        return np.asarray(x).astype(np.float64)
    values = exact(x.qvalue) * _per_value(x, x.scale)
    return values if x.offset is None else values + _per_value(x, x.offset)


def assert_rounded(got, expected, slack=1e-5):
    """`got` is a correct rounding of some values within `slack` of `expected`."""
    assert got.shape == expected.shape
    relative, step = ROUNDING[got.dtype]
    if isinstance(got, jk.QArray):
        step = step * _per_value(got, got.scale)
    allowed = np.maximum(relative * (np.abs(expected) + slack), step / 2) + slack
    error = np.abs(exact(got) - expected)
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} values are wrong, first at {np.argwhere(wrong)[0]}: "
        f"got {exact(got)[wrong][:4]}, expected {expected[wrong][:4]}"
    )


def assert_quantized(q, values, fmt, slack=1e-5):
    """`q` is `values` in a measured format."""
    scale, offset = grid(values, fmt)
    assert (q.dtype, q.scale.shape, q.offset is None) == (fmt.dtype, scale.shape, offset is None)
    np.testing.assert_allclose(q.scale, scale, rtol=1e-6, atol=slack / 7)
    if offset is not None:
        np.testing.assert_allclose(q.offset, offset, atol=slack)
    if fmt.full_range:  # The largest value is clamped.
        top = jnp.iinfo(fmt.dtype).max * scale + (0 if offset is None else offset)
        values = np.minimum(values, _per_value(q, top))
    assert_rounded(q, values, slack)


def relative_error(got, expected):
    return np.linalg.norm(exact(got) - exact(expected)) / np.linalg.norm(exact(expected))


def layer_norm(x, gamma, beta=None, epsilon=1e-5, rms=False):
    x = exact(x) if rms else exact(x) - exact(x).mean(-1, keepdims=True)
    out = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * exact(gamma)
    return out if beta is None else out + exact(beta)


ACTIVATIONS = {
    None: lambda x: x,
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


def linear(x, weight, bias=None, activation=None):
    out = exact(x) @ exact(weight).T
    return ACTIVATIONS[activation](out if bias is None else out + exact(bias))


def _by_head(x, heads):
    return np.repeat(np.swapaxes(exact(x), -2, -3), heads // x.shape[-2], -3)


def _scores(query, key, bias=0.0, allowed=True, scale=None):
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key = (_by_head(x, query.shape[-2]) for x in (query, key))
    return np.where(allowed, scale * query @ np.swapaxes(key, -1, -2) + exact(bias), -np.inf)


def logsumexp(query, key, **options):
    return np.swapaxes(np.logaddexp.reduce(_scores(query, key, **options), axis=-1), -1, -2)


def attention(query, key, value, **options):
    """On `[batch, length, heads, head_dim]`."""
    scores, value = _scores(query, key, **options), _by_head(value, query.shape[-2])
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.swapaxes(weights @ value, -2, -3)


def multihead_attention(x, weight, qkv_bias, heads, **options):
    qkv = linear(x, weight, qkv_bias).reshape(*x.shape[:-1], 3, heads, -1)
    return attention(*np.moveaxis(qkv, -3, 0), **options).reshape(*x.shape[:-1], -1)


def block(b, x, bias=0.0, allowed=True):
    if b.is_causal:
        allowed = allowed & np.tri(x.shape[-2], dtype=bool)

    def norm(values, n):
        return layer_norm(values, n.gamma, n.beta, b.epsilon, b.rms)

    def attend(h):
        weight = b.qkv.weight
        h = multihead_attention(h, weight, b.qkv.bias, b.num_heads, allowed=allowed, bias=bias)
        return linear(h, b.attention_out.weight, b.attention_out.bias)

    def mlp(h):
        h = linear(h, b.mlp_in.weight, b.mlp_in.bias, b.activation)
        return linear(h, b.mlp_out.weight, b.mlp_out.bias)

    x = exact(x)
    for half, n in ((attend, b.attention_norm), (mlp, b.mlp_norm)):
        x = norm(x + half(x), n) if b.post_norm else x + half(norm(x, n))
    return x


def gathered_and_scattered(x, part, indices):
    gathered, scattered = np.zeros_like(part), x.copy()
    for (*sequence, i), index in np.ndenumerate(indices):
        if 0 <= index < x.shape[indices.ndim - 1]:
            gathered[*sequence, i] = x[*sequence, index]
            scattered[*sequence, index] = part[*sequence, i]
    return gathered, scattered
