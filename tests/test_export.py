"""Programs that go through `jax.export`."""

import jax
import numpy as np

import jaxkern as jk
from tests.blocks import make_blocks, stack, tokens
from tests.examples import assert_same, every_op, examples
from tests.oracles import BF16, FP8, normal, relative_error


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
