"""What a process starts on import, and what it can hand to another."""

import os
import subprocess
import sys

import jax
import numpy as np

import jaxkern as jk
from tests.blocks import make_blocks, stack, tokens
from tests.examples import assert_same, every_op, examples
from tests.oracles import BF16, FP8, normal, relative_error


def test_importing_and_tracing_start_no_backend():
    # This setting is refused once a backend has started.
    program = """
import jax, jaxkern
x, gamma = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 8), (8,)])
jax.eval_shape(jaxkern.linear_skip_layer_norm, x, x, x, gamma)
jax.config.update("jax_num_cpu_devices", 3)
print("set")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set\n"


def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path):
    program = """
import hashlib, jax, jaxkern, numpy
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
block = jaxkern.Block.init(jax.random.key(0), 64, 2, 128).quantize("int8")
arguments = [block] * 2, numpy.ones((4, 128, 64), "float32"), numpy.arange(4)
f = jax.jit(lambda blocks, x, lengths: jaxkern.transformer_stack(blocks, x, lengths=lengths))
events.clear()
f(*arguments).block_until_ready()
for_cuda = f.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
print(events.count("/jax/compilation_cache/cache_hits"), hashlib.sha256(for_cuda.encode()).digest())
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | cache | {"PYTHONHASHSEED": seed}
        ).split(maxsplit=1)
        for seed in "12"
    )
    assert (first[0], second[0]) == (b"0", b"1")
    assert first[1] == second[1]


@every_op
@jax.default_device("cpu")  # On a GPU, XLA may round the two programs differently.
def test_an_export_with_symbolic_sizes_takes_any(name):
    example = examples()[name]
    names = {3: "keep", 6: "length"}  # The sizes that the examples give those axes.

    def op(batched):
        return example(batched, example.shared, "xla")

    def spec(x):
        return ", ".join(["batch", *(names.get(size, "_") for size in x.shape[1:])])

    specs = jax.export.symbolic_args_specs(example.batched, jax.tree.map(spec, example.batched))
    exported = jax.export.export(jax.jit(op), platforms=["cpu"])(specs)
    assert_same(exported.call(example.batched), op(example.batched))


def test_a_padded_stack_can_be_exported_with_symbolic_sizes():
    blocks, x = jk.quantize_blocks(make_blocks(), "int8"), tokens()
    real = normal("real", *x.shape[:2]) > 0
    f = jax.jit(lambda x, real: stack(blocks, x, padding_mask=real, implementation="xla"))
    specs = jax.export.symbolic_args_specs((x, real), ("batch, length, _", "batch, length"))
    assert relative_error(jax.export.export(f)(*specs).call(x, real), f(x, real)) < 0.01


def test_no_rows_can_be_exported_with_a_symbolic_weight():
    x, weight = (jk.quantize(np.ones((rows, 16), np.float32), FP8) for rows in (0, 5))
    specs = jax.export.symbolic_args_specs(weight, "columns, _")
    assert jax.export.export(jax.jit(jk.linear))(x, specs).call(x, weight).shape == (0, 5)


def test_a_program_of_kernels_can_be_exported(hopper_plan):
    block = jk.Block.init(jax.random.key(0), 64, 2, 128).quantize("fp8")
    stack = jax.jit(lambda x: jk.transformer_stack([block] * 2, x))
    export = jax.export.export(stack, platforms=["cuda"], disabled_checks=jk.export_checks())
    assert "jaxkern_chain" in export(jax.ShapeDtypeStruct((2, 16, 64), BF16)).mlir_module()
