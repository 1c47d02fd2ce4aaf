"""Every op under JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern import launch
from tests.examples import BATCH, NAMES, examples
from tests.oracles import F16, INT8, exact, normal, relative_error, stored

every_op = pytest.mark.parametrize("name", NAMES)


def assert_same(got, expected):
    """Up to the order of rounding, which may move a bfloat16 result by a step."""
    got, expected = (
        jax.tree.leaves(x, lambda x: isinstance(x, jk.QArray)) for x in (got, expected)
    )
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(exact(a), exact(b), rtol=2**-7, atol=1e-3)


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


@every_op
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_inputs(name, axis_type):
    example = examples()[name]
    mesh = Mesh(jax.devices("cpu"), "batch", axis_types=(axis_type,))
    batched = jax.device_put(example.batched, NamedSharding(mesh, P("batch")))
    shared = jax.device_put(example.shared, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        got = jax.jit(example)(batched, shared)
    assert jax.tree.leaves(got)[0].sharding.spec[0] == "batch"
    assert_same(got, example(example.batched, example.shared, "xla"))


@every_op
def test_scan_inside_shard_map(run, name):
    example = examples()[name]

    def sharded(batched, shared, implementation):
        def body(batched, shared):
            return jax.lax.map(lambda one: example(one, shared, implementation), batched)

        mesh = Mesh(jax.devices()[:BATCH], "batch")
        specs = {"in_specs": (P("batch"), P()), "out_specs": P("batch")}
        return jax.jit(jax.shard_map(body, mesh=mesh, **specs))(batched, shared)

    got = run(sharded, *jax.device_get((example.batched, example.shared)))
    assert_same(got, run(example, example.batched, example.shared))


@pytest.mark.parametrize(
    "name", [name for name in NAMES if not re.search("quantize|sort|pack", name)]
)
def test_gradients_against_finite_differences(name):
    example = examples("f32", "f32")[name]
    arguments = example.batched | example.shared
    floats = {key: value for key, value in arguments.items() if value.dtype == np.float32}
    check_grads(lambda floats: example(arguments | floats, {}), [floats], 1, eps=1e-2, rtol=5e-3)


def test_gradients_with_explicitly_sharded_inputs():
    def loss(table, weight, ids):
        return jnp.sin(jk.linear(jk.embedding_lookup(table, ids), weight)).sum()

    arguments = *normal("x", 2, 8, 16).astype(np.float32), np.arange(12).reshape(4, 3)
    gradient = jax.jit(jax.grad(loss, argnums=(0, 1)))
    mesh = Mesh(jax.devices("cpu"), "x", axis_types=(AxisType.Explicit,))
    shardings = tuple(NamedSharding(mesh, spec) for spec in (P(), P(None, "x"), P("x")))
    with jax.set_mesh(mesh):
        got = gradient(*jax.device_put(arguments, shardings))
    assert_allclose(jax.device_get(got), gradient(*arguments), atol=1e-4)


@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(None, None, "x")])
def test_attention_on_any_explicitly_sharded_axis(spec):
    def pull_back(x, weight, ids):
        attend = functools.partial(jk.multihead_attention, num_heads=4, segment_ids=ids)
        return jax.vjp(attend, x, weight)[1](attend(x, weight))

    x, weight = normal("x", 4, 8, 32).astype(F16), normal("w", 96, 32, deviation=0.1).astype(F16)
    arguments = x, weight, np.arange(32).reshape(4, 8) // 3
    mesh = Mesh(jax.devices("cpu"), "x", axis_types=(AxisType.Explicit,))
    shardings = tuple(NamedSharding(mesh, each) for each in (spec, P(), P(*spec[:2])))
    with jax.set_mesh(mesh):
        got = jax.jit(pull_back)(*jax.device_put(arguments, shardings))
    for ours, expected in zip(jax.device_get(got), jax.jit(pull_back)(*arguments), strict=True):
        assert relative_error(ours, exact(expected)) < 2e-3


def test_the_gradient_of_a_replicated_weight_inside_shard_map():
    x, weight = normal("x", 4, 3, 16).astype(np.float32), normal("w", 8, 16).astype(np.float32)
    mesh = Mesh(jax.devices("cpu"), "batch")
    sharded = jax.shard_map(jk.linear, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    got, expected = (
        jax.grad(lambda w, f=f: (f(x, w) ** 2).sum())(weight) for f in (sharded, jk.linear)
    )
    assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "f", [lambda x: jk.quantize(x, INT8), lambda x: jk.layer_norm(x, x[0], out_format=INT8)]
)
def test_a_quantized_result_cannot_be_differentiated(f):
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda x: jk.dequantize(f(x)).sum())(jnp.ones((2, 8)))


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
