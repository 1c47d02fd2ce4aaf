import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.block import SITES
from tests import oracles
from tests.oracles import BF16, FP8, INT8, exact, relative_error
from tests.test_stack import expected, make_blocks, tokens


def static_sites(block):
    return [site for site in SITES if getattr(block, site).input_format.scale is not None]


def test_fp8_measures_a_scale_only_where_nothing_bounds_the_input():
    first, second = jk.quantize_blocks(make_blocks(2), "fp8")
    assert static_sites(first) == ["mlp_in", "mlp_out"]
    assert static_sites(second) == list(SITES)
    assert static_sites(make_blocks(1, post_norm=False)[0].quantize("fp8")) == list(SITES)
    assert first.fast_accumulation and first.qkv.weight.dtype == FP8


def test_int8_measures_every_scale():
    block = make_blocks(1)[0].quantize("int8")
    assert static_sites(block) == []
    assert (block.mlp_in.weight.dtype, block.mlp_in.weight.scale.shape) == (INT8, (128, 1))


@pytest.mark.parametrize("site", SITES)
def test_the_worst_input_reaches_the_bound_and_does_not_pass_it(site):
    block = make_blocks(1, post_norm=False)[0].quantize("fp8")
    norm = block.attention_norm if site in ("qkv", "attention_out") else block.mlp_norm
    weight, bias = np.eye(64), 0
    if site == "attention_out":
        weight, bias = exact(block.qkv.weight)[128:], exact(block.qkv.bias)[128:]
    elif site == "mlp_out":
        weight, bias = exact(block.mlp_in.weight), exact(block.mlp_in.bias)
    # For each output, the inputs that line up with its weights and against them.
    aimed = weight * exact(norm.gamma)
    normed = oracles.layer_norm(np.concatenate([aimed, -aimed]), norm.gamma, norm.beta, 0, rms=True)
    worst = np.abs(normed @ weight.T + bias).max()
    assert_allclose(448 * getattr(block, site).input_format.scale, worst, rtol=1e-5)


@pytest.mark.parametrize("recipe", ["fp8", "int8"])
def test_a_block_takes_half_the_bytes_of_bfloat16(recipe):
    def size(block):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(block))

    block = jax.eval_shape(lambda: jk.Block.init(jax.random.key(0), param_dtype=BF16))
    assert size(jax.eval_shape(lambda block: block.quantize(recipe), block)) < 0.51 * size(block)


def test_a_custom_recipe_by_site():
    blocks, x = make_blocks(), tokens()
    recipe = jk.Recipe({"qkv": INT8, "mlp_in": jk.Format(jnp.int4, group_size=16)}, {"qkv": INT8})
    quantized = jk.quantize_blocks(blocks, recipe)
    assert [getattr(quantized[0], site).weight.dtype for site in SITES] == [
        INT8,
        BF16,
        jnp.int4,
        BF16,
    ]
    assert relative_error(jk.transformer_stack(quantized, x), expected(quantized, x)) < 0.015


def test_quantizing_twice_is_refused():
    with pytest.raises(ValueError, match="already quantized"):
        make_blocks(1)[0].quantize("fp8").quantize("int8")
