import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern import launch, linker
from jaxkern.ops import tiling
from tests.examples import examples
from tests.ops.matmuls import forced
from tests.oracles import BF16, FP8, INT4, INT8, exact, normal, stored
from tests.programs import lowered_for_cuda


def layers(x, weights, biases, implementation=None):
    """Every way in which a value can pass from one op to another."""
    options = {"implementation": implementation}
    width, early = x.shape[-1], []
    for i in range(len(weights)):
        q = jk.quantize(x, FP8, **options)
        weight = jk.quantize(weights[i], FP8, **options)
        x, residual = jk.linear_skip_layer_norm(q, weight, x, biases[i], **options)
        early.append(residual)
        x = jk.linear(x.reshape(-1, width), weights[i], biases[i], **options).reshape(x.shape)
        x = jk.dequantize(jk.quantize(x, INT4, **options), BF16, **options)
    x = jk.layer_norm(jnp.flip(x, 0), biases[0], **options)
    x = jk.scatter_tokens(x, early[1][:, :1], np.zeros((len(x), 1), np.int32), **options)
    return jk.layer_norm(x[1:], biases[1], **options), early[0], weights[1]


def arguments(rows=5, width=64):
    shapes = {"x": (2, rows, width), "weights": (6, width, width), "biases": (6, width)}
    return [stored(normal(name, *shape, deviation=0.2), "bf16") for name, shape in shapes.items()]


def jitted(f):
    return jax.jit(f, static_argnames="implementation")


def assert_identical(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_array_equal(exact(ours), exact(theirs))


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (70, 256), (3000, 768), (5, 34)])
def test_the_same_bits_as_without(run, rows, width):
    inputs = arguments(rows, width)
    expected = run(jitted(layers), *inputs)
    chained = jitted(jk.chain(layers))
    for _ in range(3):
        assert_identical(run(chained, *inputs), expected)


def test_every_op_in_one_chain(run):
    def all_ops(inputs, implementation):
        return {name: e(*inputs[name], implementation) for name, e in every.items()}

    every = examples()
    inputs = {name: (e.batched, e.shared) for name, e in every.items()}
    assert_identical(run(jitted(jk.chain(all_ops)), inputs), run(jitted(all_ops), inputs))


@pytest.mark.parametrize("spared_bytes", [2**20, 256])
def test_inside_a_scan_over_slices_that_are_not_aligned(run, monkeypatch, spared_bytes):
    monkeypatch.setattr(launch, "_SPARED_BYTES", spared_bytes)

    def step(x, implementation):
        for _ in range(12):
            x = jk.layer_norm(x, x[0], implementation=implementation)
        return x

    def scanned(step, xs, implementation):
        return jax.lax.map(functools.partial(step, implementation=implementation), xs)

    xs = stored(normal("x", 5, 5, 35), "bf16")
    got, expected = (run(jitted(functools.partial(scanned, f)), xs) for f in (jk.chain(step), step))
    assert_identical(got, expected)


def test_steps_share_their_memory_and_read_slices_in_place(hopper_plan, monkeypatch):
    monkeypatch.setattr(linker, "_LEAST_CALLS", 1)

    def f(x, weights):
        for i in range(len(weights)):
            x = jk.linear(x, weights[i])
        return x

    shapes = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(1000, 64), (20, 64, 64)])
    text = lowered_for_cuda(jk.chain(f), *shapes)
    assert re.findall(r"= stablehlo\.(\w+) (\S+)\(", text) == [("custom_call", "@jaxkern_chain")]
    assert len(re.findall(r"tensor<\d+xui8>", text)) == 3  # Two for x by turns, and the spare.
    assert "slice" not in text


def test_a_grid_whose_bytes_of_prefetch_would_overflow(hopper, monkeypatch):
    """2**19 blocks, each of which could fetch 2**13 bytes at a time."""
    x, weight = (jk.QArray(jnp.ones((rows, 16), jnp.int8), 1) for rows in (2**18, 2**13))
    f = jk.chain(lambda *args: jk.linear(*args, out_format=jk.Format(jnp.int8, scale=1)).qvalue)
    with forced(monkeypatch, "for_linear", tiling.Tiling(64, 64, hopper=False)):
        assert (jax.jit(f)(x, weight)[:: 2**10] == 16).all()


def test_keys_and_unused_ops(kernels):
    def f(x, keys):
        jk.quantize(x, INT8)
        return jk.gather_tokens(x, jk.sample_tokens(keys[1], (2,), 8, 3))

    inputs = jnp.arange(16.0).reshape(2, 8), jax.random.split(jax.random.key(0))
    text = lowered_for_cuda(jk.chain(f), *inputs)
    assert re.findall(r'handler = "(\w+)"', text) == ["sample_tokens", "gather_tokens"]
    assert_identical(jax.jit(jk.chain(f))(*inputs), f(*inputs))


def test_an_op_without_a_kernel_says_why(kernels):
    def f(x, implementation=None):
        return jk.linear(jk.layer_norm(x, x[0]), x, implementation=implementation)

    x = jnp.ones((8, 8))
    steps = jk.explain(jk.chain(f), x, platform="cuda")
    assert [step.implementation for step in steps] == ["cuda", "xla"]
    assert "dot_general" in lowered_for_cuda(jk.chain(f), x)
    with pytest.raises(ValueError, match="16-bit or 8-bit"):
        lowered_for_cuda(jk.chain(functools.partial(f, implementation="cuda")), x)


def smooth(x, weight):
    return jnp.sin(jk.linear(jk.layer_norm(x, weight[0]), weight)).sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(f, (0, 1)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.vmap(f, (0, None)),
        lambda f: jax.hessian(f),
        lambda f: lambda x, weight: jk.chain(lambda x: f(x, weight))(x),
    ],
)
def test_transformations(transform):
    inputs = stored(normal("x", 2, 3, 8), "f32"), stored(normal("w", 4, 8), "f32")
    got, expected = (jax.jit(transform(f))(*inputs) for f in (jk.chain(smooth), smooth))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_effects_are_kept():
    seen = []

    def f(x):
        jax.debug.callback(lambda codes: seen.append(int(codes[0])), jk.quantize(x, INT8).qvalue)
        return x

    jax.jit(jk.chain(f))(jnp.ones(8))
    jax.effects_barrier()
    assert seen == [127]
