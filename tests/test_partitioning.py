"""Kernels on a sharded batch."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from jaxkern import dispatch, extension, layout, partitioning
from tests.blocks import make_blocks
from tests.examples import NAMES, assert_same, examples
from tests.models import tiny
from tests.oracles import BF16, F32, INT8, exact, normal, relative_error, stored
from tests.programs import MOVES, every_axis_type


@pytest.fixture
def compiled(hopper_plan):
    """The CUDA program as the CPU's compiler splits it over four devices. It cannot be run."""
    for name, handler in extension.module.handlers.items():
        jax.ffi.register_ffi_target(f"jaxkern_{name}", handler, platform="cpu")

    def text(traced):
        return traced.lower(lowering_platforms=("cuda",)).compile().as_text()

    with jax.default_device("cpu"):
        yield text


def on_mesh(f, batched, shared, axis_type, platform="cpu"):
    """Traces `f`, with the batch split over one of two axes."""
    devices = np.reshape(jax.devices(platform), (-1, 2))
    mesh = Mesh(devices, ("model", "batch"), axis_types=(axis_type,) * 2)

    def abstract(tree, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    with jax.set_mesh(mesh):
        return jax.jit(f).trace(abstract(batched, P("batch")), abstract(shared, P()))


def training_step(batched, shared):
    def loss(table, blocks):
        x = jk.embedding_lookup(table, batched["ids"])
        x = jk.transformer_block(blocks[0], x, lengths=batched["lengths"])
        x = jk.with_token_drop(
            functools.partial(jk.transformer_block, blocks[1]), x, batched["kept"]
        )
        return jnp.sin(x.astype(F32)).sum()

    return jax.grad(loss, (0, 1))(*shared)


def training_inputs():
    ids = np.arange(8 * 70, dtype=np.int32).reshape(8, 70) % 33
    batched = {"ids": ids, "lengths": 70 - ids[:, 0], "kept": np.int32([range(0, 70, 2)] * 8)}
    return batched, (stored(normal("table", 33, 64), "bf16"), make_blocks(2))


@every_axis_type
@pytest.mark.parametrize("name", NAMES)
def test_no_op_gathers_its_input(compiled, name, axis_type):
    example = examples()[name]
    text = compiled(on_mesh(example, example.batched, example.shared, axis_type))
    assert re.findall(r'custom_call_target="jaxkern_(\w+)"', text) == example.handlers
    assert not re.search(f"{MOVES}|all-reduce", text)


@every_axis_type
def test_a_training_step_only_sums_its_gradients(compiled, axis_type):
    text = compiled(on_mesh(training_step, *training_inputs(), axis_type))
    for handler in ("pack_tokens", "sum_rows", "(norm|activation|attention)_backward"):
        assert re.search(f"jaxkern_{handler}", text)
    assert "all-reduce" in text and not re.search(MOVES, text)


@every_axis_type
@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_no_model_gathers_its_input(compiled, tmp_path, architecture, axis_type):
    model = jk.models.quantize(jk.models.load(tiny.write(tmp_path, architecture)), "fp8")
    batch = np.zeros((64, 12), np.int32), np.ones((64, 12), bool)
    traced = on_mesh(lambda batch, model: model(*batch), batch, model, axis_type)
    assert not re.search(f"{MOVES}|all-reduce", traced.lower().compile().as_text())
    # The CPU's compiler cannot take a cumsum that is lowered for CUDA.
    if model.skipped_id is None:
        text = compiled(traced)
        assert "jaxkern_pack_tokens" in text and not re.search(f"{MOVES}|all-reduce", text)


@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, "x")])
def test_any_leading_dimension_can_be_sharded(compiled, spec):
    mesh = Mesh(jax.devices("cpu"), "x")
    x = jax.ShapeDtypeStruct((3, 4, 8, 64), BF16, sharding=NamedSharding(mesh, spec))
    f = jax.vmap(lambda x: jk.linear(jk.quantize(x, INT8), stored(normal("w", 8, 64), "int8")))
    assert not re.search(MOVES, compiled(jax.jit(f).trace(x)))


def test_the_same_call_inside_and_outside_shard_map(compiled):
    mesh, norm = Mesh(jax.devices("cpu"), "x"), lambda x: jk.layer_norm(x, np.ones(64, F32))
    inside = jax.shard_map(norm, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    sharding = NamedSharding(mesh, P("x"))
    both = (jax.ShapeDtypeStruct((rows, 64), F32, sharding=sharding) for rows in (32, 8))
    assert not re.search(MOVES, compiled(jax.jit(lambda a, b: (inside(a), norm(b))).trace(*both)))


@every_axis_type
def test_a_large_tables_gradient_is_not_held_for_each_device(compiled, axis_type):
    def gradient(ids, table):
        return jax.grad(lambda table: jnp.sin(jk.embedding_lookup(table, ids)).sum())(table)

    table = jax.ShapeDtypeStruct((2**16, 4096), F32)
    text = compiled(on_mesh(gradient, np.zeros((8, 4), np.int32), table, axis_type))
    assert not re.search(r"f32\[(1,)*[24],65536,4096", text)


def test_shardings_that_only_jit_knows(compiled, monkeypatch):
    monkeypatch.setattr(layout, "_unseen_shards", lambda: 1 if layout.on_one_device.value else 4)
    monkeypatch.setattr(dispatch, "local_card", lambda: dispatch.HOPPER)
    monkeypatch.setattr(dispatch, "_installation_problem", lambda: None)
    blocks, x = jax.device_get(make_blocks(1)), normal("x", 8, 70, 64).astype(F32)

    def f(x):
        return jk.transformer_stack(blocks, x, padding_mask=x[..., 0] > 0)

    sharding = NamedSharding(Mesh(jax.devices("cpu"), "batch"), P("batch"))
    spread, alone = (compiled(jax.jit(f, in_shardings=s).trace(x)) for s in (sharding, None))
    assert "jaxkern_linear" in spread and not re.search(MOVES, spread)
    assert "jaxkern_chain" in alone and "conditional(" not in alone + spread
    assert [step.op for step in jk.explain(f, x)].count("pack_tokens") == 1


@every_axis_type
def test_a_training_step_on_four_devices(axis_type):
    batched, shared = jax.device_get(training_inputs())
    with jax.default_device("cpu"):
        expected = jax.jit(training_step)(batched, shared)
    program = on_mesh(training_step, batched, shared, axis_type).lower().compile()
    got = program(*jax.device_put((batched, shared), program.input_shardings[0]))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert relative_error(ours, exact(theirs)) < 2**-7


@pytest.fixture
def shard_by_shard(gpu, monkeypatch):
    """Runs `f` with each custom call on two shards in turn, as XLA would on two devices."""
    whole = partitioning._call_p.bind

    def in_turn(*arrays, rank, results, **params):
        batch = results[0].shape[:rank]
        axis = next(i for i, size in enumerate(batch) if size % 2 == 0)

        def half(x):
            return x.update(shape=(*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :]))

        halves = tuple(half(result) if result.ndim >= rank else result for result in results)
        shards = (jnp.split(x, 2, axis) if x.ndim >= rank else (x, x) for x in arrays)
        both = (
            whole(*own, rank=rank, results=halves, **params) for own in zip(*shards, strict=True)
        )
        pairs = zip(*both, strict=True)
        return [jnp.concatenate(pair, axis) if pair[0].ndim >= rank else pair[0] for pair in pairs]

    def run(f, *args):
        with monkeypatch.context() as patch:
            patch.setattr(partitioning._call_p, "bind", in_turn)
            patch.setattr(partitioning, "device_count", lambda _: 2)
            patch.setattr(layout, "most_shards", lambda _: 2)
            return jax.jit(lambda *args: f(*args))(*args)

    return run


@pytest.mark.parametrize("name", NAMES)
def test_each_kernel_on_shards(shard_by_shard, name):
    example = examples()[name]
    arguments = example.batched, example.shared
    assert_same(shard_by_shard(example, *arguments), example(*arguments))


def test_attention_in_parts_of_the_keys_on_shards(shard_by_shard):
    query, key = (stored(normal("x", 2, length, 2, 64), "bf16") for length in (1, 4000))
    got = shard_by_shard(jk.dot_product_attention, query, key, key)
    assert_same(got, jk.dot_product_attention(query, key, key))


def test_the_backward_kernels_on_shards(shard_by_shard):
    arguments = training_inputs()
    got, expected = shard_by_shard(training_step, *arguments), jax.jit(training_step)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert relative_error(ours, exact(theirs)) < 2**-7


def test_with_a_mock_topology_of_gpus(gpu):
    program = """
import jax
jax.config.update("jax_mock_gpu_topology", "4x1x1")
jax.config.update("jax_cuda_visible_devices", "0")
from jax.sharding import AxisType
from tests.test_partitioning import *
for axis_type in (AxisType.Auto, AxisType.Explicit):
    with jax.default_device("cpu"):
        inputs = training_inputs()
    lowered = on_mesh(training_step, *inputs, axis_type, "cuda").lower()
    # XLA would wait for the mock processes to do their share of the tuning.
    text = lowered.compile({"xla_gpu_shard_autotuning": False}).as_text()
    assert "jaxkern_norm_backward" in text and not re.search(MOVES, text)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600)
