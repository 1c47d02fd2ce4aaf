"""Ops on several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.examples import BATCH, assert_same, every_op, examples
from tests.oracles import F16, F32, exact, normal, relative_error
from tests.programs import every_axis_type


@every_op
@every_axis_type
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


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
@pytest.mark.parametrize(
    "op",
    [
        lambda weight, x: jk.layer_norm(x, weight.sum(axis=0)),
        lambda weight, x: jk.linear(x, weight),
        lambda weight, x: jk.embedding_lookup(weight, (x > 0).sum(-1)),
    ],
)
def test_a_reduced_parameter_gets_an_unreduced_gradient(op, shape):
    gradient = jax.grad(lambda weight, x: jnp.sin(op(weight, x)).sum())
    arguments = normal("weight", 16, 16).astype(F32), normal("x", 8, 16).astype(F32)
    mesh = Mesh(np.reshape(jax.devices("cpu"), shape), ("x", "y"), (AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        got = jax.jit(gradient)(*jax.device_put(arguments, (P("y", reduced={"x"}), P("x"))))
        assert got.sharding.spec.unreduced == {"x"}
        got = jax.device_get(jax.sharding.reshard(got, P()))
    assert_allclose(got, gradient(*arguments), atol=1e-5)


def test_the_gradient_of_a_replicated_weight_inside_shard_map():
    x, weight = normal("x", 4, 3, 16).astype(np.float32), normal("w", 8, 16).astype(np.float32)
    mesh = Mesh(jax.devices("cpu"), "batch")
    sharded = jax.shard_map(jk.linear, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    got, expected = (
        jax.grad(lambda w, f=f: (f(x, w) ** 2).sum())(weight) for f in (sharded, jk.linear)
    )
    assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


def test_the_gradient_of_a_table_that_is_split_by_rows():
    table, ids = normal("table", 12, 8).astype(F32), np.array([[0, 11, 5, 5], [-1, 12, 3, 5]])
    cotangent = normal("cotangent", 2, 4, 8).astype(F32)
    split = jax.shard_map(
        functools.partial(jk.embedding_lookup, axis_name="rows"),
        mesh=Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("batch", "rows")),
        in_specs=(P("rows"), P("batch")),
        out_specs=P("batch"),
    )
    got = jax.jit(jax.grad(lambda table: (split(table, ids) * cotangent).sum()))(table)
    expected = np.einsum("btr,btw->rw", ids[..., None] == np.arange(12), cotangent)
    assert_allclose(got, expected, atol=1e-6)
