"""Arrays of over 2**31 elements, and sizes that no kernel can index."""

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from tests import oracles
from tests.oracles import BF16, F32, INT4, INT8, assert_rounded, exact, normal, stored
from tests.programs import lowered_for_cuda

WIDTH = 4096
ROWS = 2**31 // WIDTH + 3
CUDA = {"implementation": "cuda"}


def on_last_rows(f, last):
    """The end of `f`, of zeros that end in `last`."""

    count = last.shape[0]

    @jax.jit
    def program(last):
        whole = jax.tree.map(lambda leaf: jnp.pad(leaf, [(ROWS - count, 0), (0, 0)]), last)
        return jax.tree.map(lambda leaf: leaf[-count:], f(whole))

    return program(last)


def test_lookup(gpu):
    last = stored(normal("table", 2, WIDTH), "int8")
    out = on_last_rows(lambda table: jk.embedding_lookup(table, jnp.arange(ROWS), **CUDA), last)
    assert_rounded(out, exact(last))


@pytest.mark.parametrize("fmt", [jk.Format(INT8), jk.Format(INT4, group_size=128)])
def test_quantize_and_dequantize(gpu, fmt):
    def round_trip(x):
        q = jk.quantize(x, fmt, **CUDA)
        return q, jk.dequantize(q, BF16, **CUDA)

    last = stored(normal("x", 2, WIDTH), "bf16")
    q, restored = on_last_rows(round_trip, last)
    oracles.assert_quantized(q, exact(last), fmt)
    assert_rounded(restored, exact(q))


def test_norm(gpu):
    last, gamma = stored(normal("x", 2, WIDTH), "int8"), normal("gamma", WIDTH).astype(F32)
    out = on_last_rows(lambda x: jk.layer_norm(x, gamma, out_format=BF16, **CUDA), last)
    assert_rounded(out, oracles.layer_norm(last, gamma))


@pytest.mark.parametrize("card", ["9.0", "8.0"])
@pytest.mark.parametrize(("depth", "columns"), [(WIDTH, 64), (64, WIDTH)])
def test_matmul(hopper, card, depth, columns):
    last = stored(normal("x", 2, depth), "int8")
    weight = stored(normal("weight", columns, depth, deviation=depth**-0.5), "int8")
    with jk.plan_for(card):
        out = on_last_rows(lambda x: jk.linear(x, weight, **CUDA), last)
    assert_rounded(out, oracles.linear(last, weight))


def test_matmul_with_such_a_weight(gpu):
    last, x = stored(normal("weight", 2, WIDTH), "int8"), stored(normal("x", 5, WIDTH), "int8")
    out = on_last_rows(lambda weight: jk.linear(x, weight, **CUDA).T, last)
    assert_rounded(out, oracles.linear(x, last).T)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (lambda x, **options: jk.quantize(x, INT8, **options), [(2**31, 8)]),
        (lambda x, **options: jk.quantize(x, INT8, **options), [(2**31,)]),
        (jk.layer_norm, [(2**16, 2**15, 8), (8,)]),
        (jk.linear, [(2**31, 16), (16, 16)]),
        (jk.linear, [(1, 2**30), (8, 2**30)]),
        (jk.dot_product_attention, [(2**20, 2**8, 2**3, 8)] * 3),
        (lambda x, **options: jk.embedding_lookup(x, 0, **options), [(2**30 + 1, 8)]),
    ],
)
def test_what_no_kernel_can_index_falls_back_or_is_refused(kernels, op, shapes):
    arguments = [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]
    (step,) = jk.explain(op, *arguments, platform="cuda")
    assert step.implementation == "xla" and "2**30" in step.reason
    with pytest.raises(ValueError, match=r"2\*\*30"):
        lowered_for_cuda(lambda *arrays: op(*arrays, **CUDA), *arguments)
