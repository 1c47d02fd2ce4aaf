"""Every op under JAX's transformations."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern import launch
from tests.examples import assert_same, every_op, examples
from tests.oracles import INT8, exact, normal, stored


def test_every_op_has_an_example():
    public = (getattr(jk, name) for name in jk.__all__)
    ops = {f for f in public if inspect.isfunction(f) and f.__module__.startswith("jaxkern.ops.")}
    # That one takes a key, and no batch.
    assert ops - {each.op for each in examples().values()} == {jk.sample_tokens}


def stacked(trees, axis=0):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


def reversed_rows(tree):
    return jax.tree.map(lambda leaf: leaf[::-1] if leaf.ndim else leaf * 2, tree)


@every_op
def test_jit_scan_and_numpy_inputs(run, name):
    example = examples()[name]

    def scanned(batched, shared, implementation):
        return jax.lax.map(lambda one: example(one, shared, implementation), stacked([batched] * 2))

    got = run(jax.jit(scanned, static_argnames="implementation"), example.batched, example.shared)
    eager = run(example, *jax.device_get((example.batched, example.shared)))
    assert_same(got, stacked([eager] * 2))


@pytest.mark.parametrize("width", [34, 256])
def test_scan_over_slices_that_may_not_be_aligned(run, width):
    def step(x, implementation):
        options = {"implementation": implementation}
        q = jk.quantize(x, jnp.int4, **options)
        normed = jk.layer_norm(x, jnp.ones(width), **options)
        return q, normed, jk.scatter_tokens(x, normed[:1], np.array([2]), **options)

    def scanned(xs, implementation):
        return jax.lax.map(functools.partial(step, implementation=implementation), xs)

    values = normal("x", 5, 3, width)
    xs = stored(values, "bf16")
    got = run(jax.jit(scanned, static_argnames="implementation"), xs)
    assert_array_equal(exact(xs), exact(stored(values, "bf16")))
    assert_same(got, stacked([run(step, x) for x in xs]))


@pytest.mark.parametrize(("start", "spared_bytes"), [(1, 2**20), (2, 256), (64, 2**20)])
def test_slices_that_start_anywhere(run, monkeypatch, start, spared_bytes):
    monkeypatch.setattr(launch, "_SPARED_BYTES", spared_bytes)
    jax.clear_caches()

    def f(flat, implementation):
        x, vector = flat[start : start + 1024].reshape(8, 128), flat[start + 4 : start + 132]
        options = {"implementation": implementation}
        heads = x.reshape(1, 8, 2, 64)
        return (
            jk.quantize(x, INT8, **options),
            jk.layer_norm(x, vector, **options),
            jk.linear(x, x, flat[start : start + 8], **options),
            jk.dot_product_attention(heads, heads, heads, **options),
            jk.gather_tokens(x, np.array([3]), **options),
        )

    flat = stored(normal("x", 2000), "bf16")
    assert_same(run(jax.jit(f, static_argnames="implementation"), flat), run(f, flat))


@every_op
def test_nested_vmap_over_an_inner_axis(run, name):
    example = examples()[name]
    versions = [example.batched, reversed_rows(example.batched), example.batched]

    def mapped(batched, implementation):
        one = functools.partial(example, shared=example.shared, implementation=implementation)
        return jax.vmap(jax.vmap(one), in_axes=1)(batched)

    got = run(mapped, stacked(versions, axis=1))
    assert_same(got, stacked([run(example, version, example.shared) for version in versions]))


@every_op
def test_vmap_over_one_argument_at_a_time(run, name):
    example = examples()[name]
    arguments = example.batched | example.shared
    for key, value in arguments.items():

        def one(value, implementation, key=key):
            return example(arguments | {key: value}, {}, implementation)

        def mapped(values, implementation, one=one):
            return jax.vmap(functools.partial(one, implementation=implementation))(values)

        versions = [value, reversed_rows(value)]
        assert_same(run(mapped, stacked(versions)), stacked([run(one, v) for v in versions]))


def test_a_transposed_donated_input_that_is_passed_twice(run):
    def f(x, implementation):
        return jk.skip_layer_norm(x.T, x.T, jnp.ones(64), implementation=implementation)[1]

    values = normal("x", 64, 40)
    jitted = jax.jit(f, static_argnames="implementation", donate_argnums=0)
    assert_array_equal(
        exact(run(jitted, stored(values, "bf16"))), 2 * exact(stored(values, "bf16")).T
    )


def test_a_traced_scale_compiles_once(run):
    traces = []

    @functools.partial(jax.jit, static_argnames="implementation")
    def f(x, fmt, implementation):
        traces.append(fmt)
        return jk.quantize(x, fmt, implementation=implementation).qvalue

    codes = [run(f, jnp.full(8, 8.0), jk.Format(INT8, scale=scale))[0] for scale in (1.0, 2.0)]
    assert codes == [8, 4] and len(traces) == 1


def test_matmul_precision_is_that_of_trace_time():
    def f(x):
        with jax.default_matmul_precision("highest"):
            return jk.linear(x, x)

    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" in jax.jit(f).lower(jnp.ones((8, 8))).as_text()


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_array_equal(jk.linear(jnp.ones((1, 4)), jnp.ones((2, 4))), [[4, 4]])
