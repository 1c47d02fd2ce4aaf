import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern.block import SITES
from tests import oracles
from tests.blocks import STYLES, expected, make_blocks, stack, tokens
from tests.oracles import BF16, FP8, INT8, exact, normal, relative_error, stored


def static_sites(block):
    return [site for site in SITES if getattr(block, site).input_format.scale is not None]


def test_fp8_measures_a_scale_only_where_nothing_bounds_the_input():
    first, second = jk.quantize_blocks(make_blocks(2), "fp8")
    assert static_sites(first) == ["mlp_in", "mlp_out"]
    assert static_sites(second) == list(SITES)
    assert static_sites(make_blocks(1, post_norm=False)[0].quantize("fp8")) == list(SITES)
    assert first.fast_accumulation and first.qkv.weight.dtype == FP8


def test_fp8_weights_get_scales_that_spare_the_channels_with_a_large_gamma():
    (block,) = make_blocks(1)
    norm = dataclasses.replace(block.attention_norm, gamma=block.attention_norm.gamma.at[3].set(8))
    mlp_out = dataclasses.replace(block.mlp_out, weight=block.mlp_out.weight.at[0].set(0))
    block = dataclasses.replace(block, attention_norm=norm, mlp_out=mlp_out)

    def gain(site, columns):
        weight = getattr(block, site).weight
        ours, plain = getattr(block.quantize("fp8"), site).weight, jk.quantize(weight, FP8)
        assert (ours.scale >= plain.scale * 0.999).all() and (ours.scale < 2 * plain.scale).all()
        errors = [relative_error(exact(q)[:, columns], weight[:, columns]) for q in (ours, plain)]
        return errors[0] / errors[1]

    assert gain("mlp_out", slice(None)) < 0.9 and gain("mlp_in", 3) < 0.3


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


def with_outliers(blocks):
    """Norms that magnify two channels, and matmuls after them that undo it, as in real models."""
    factor = jnp.ones(64).at[jnp.array([3, 40])].set(60)

    def changed(block):
        fields = {}
        for name, site in (("attention_norm", "qkv"), ("mlp_norm", "mlp_in")):
            fields[name] = jax.tree.map(lambda leaf: leaf * factor, getattr(block, name))
            dense = getattr(block, site)
            fields[site] = dataclasses.replace(dense, weight=dense.weight / factor[None])
        return dataclasses.replace(block, **fields)

    return list(map(changed, blocks))


def other_tokens():
    return stored(normal("calibration", 4, 50, 64), "bf16")


@pytest.mark.parametrize(("recipe", "tolerance"), [("int8", 0.02), ("mixed", 0.04)])
def test_smoothing_takes_the_harm_out_of_outliers(run, recipe, tolerance):
    blocks, x = with_outliers(make_blocks(post_norm=False)), tokens()
    smoothed = jk.quantize_blocks(blocks, recipe, calibration=other_tokens())
    assert relative_error(run(stack, smoothed, x), expected(blocks, x)) < tolerance
    assert relative_error(stack(jk.quantize_blocks(blocks, "int8"), x), expected(blocks, x)) > 0.1


def test_smoothing_gives_a_channel_the_same_size_in_both_operands():
    (block,), x = make_blocks(1), other_tokens()
    qkv = block.quantize("int8", calibration=x).qkv
    values, weight = np.abs(exact(x)).reshape(-1, 64), np.abs(exact(qkv.weight))
    usual = np.cbrt(((values / values.max(-1, keepdims=True)) ** 3).mean(0))
    of_input = np.sqrt(usual * values.max(0)) * qkv.input_format.premultiply
    assert_allclose(of_input, np.sqrt(np.sqrt((weight**2).mean(0)) * weight.max(0)), rtol=0.01)


def test_under_a_static_scale_it_gives_the_same_largest_value():
    (block,), x = make_blocks(1), other_tokens()
    qkv = block.quantize(jk.Recipe(INT8, INT8, scales="calibrated", smooth=True), calibration=x).qkv
    assert_allclose(127 * qkv.input_format.scale, np.abs(exact(qkv.weight)).max(), rtol=0.01)
    of_input = np.abs(exact(x)).max((0, 1)) * qkv.input_format.premultiply
    assert_allclose(of_input, np.abs(exact(qkv.weight)).max(0), rtol=0.01)


def test_a_channel_that_calibration_left_idle_does_not_swamp_the_others():
    (block,), x = make_blocks(1), tokens()
    smoothed = block.quantize("int8", calibration=other_tokens().at[..., :4].set(0))
    assert relative_error(stack([smoothed], x), expected([block], x)) < 0.02


def test_mixed_measures_scales_only_in_the_norms():
    _, block = jk.quantize_blocks(make_blocks(2), "mixed", calibration=other_tokens())
    assert [getattr(block, site).weight.dtype for site in SITES] == [INT8, FP8, INT8, FP8]
    assert static_sites(block) == ["attention_out", "mlp_out"]
    # Smoothing leaves the product as it was, and so its bound.
    bounded = jk.quantize_blocks(make_blocks(2), "fp8")[1]
    assert_allclose(block.mlp_out.input_format.scale, bounded.mlp_out.input_format.scale, rtol=0.02)


@pytest.mark.parametrize("style", STYLES)
def test_all_int8_with_calibrated_scales(run, style):
    blocks, x = make_blocks(**STYLES[style]), tokens()
    recipe = jk.Recipe(INT8, INT8, scales="calibrated", residual=INT8)
    quantized = jk.quantize_blocks(blocks, recipe, calibration=[other_tokens(), x])
    largest = max(np.abs(exact(each)).max() for each in (x, other_tokens()))
    assert_allclose(quantized[0].attention_out.skip_format.scale, largest / 127, rtol=1e-6)
    assert static_sites(quantized[0]) == list(SITES) and quantized[2].mlp_out.skip_format.scale > 0
    got = run(stack, quantized, x)
    assert got.dtype == blocks[0].dtype and 0.015 < relative_error(got, expected(blocks, x)) < 0.06


@pytest.mark.parametrize(("post_norm", "is_static"), [(True, True), (False, False)])
def test_a_residual_stream_is_bounded_only_after_a_norm(run, post_norm, is_static):
    blocks, x = make_blocks(2, post_norm=post_norm), tokens()
    recipe = dataclasses.replace(jk.Recipe.named("fp8"), residual=FP8)
    quantized = jk.quantize_blocks(blocks, recipe)
    assert (quantized[1].attention_out.skip_format.scale is not None) == is_static
    assert relative_error(run(stack, quantized, x), expected(blocks, x)) < 0.08


@pytest.mark.parametrize("rows", [4, 12])
def test_calibration_counts_only_real_tokens_of_all_batches(rows):
    (block,), x = make_blocks(1), stored(normal("x", rows, 50, 64), "bf16")
    real = np.tile(np.arange(50) < 30, (rows, 1))
    padded = x.at[~real].set(np.nan)
    forms = [(padded, real), iter([(padded[:1], real[:1].astype(int)), x[1:, :30]])]
    clean = block.quantize("int8", calibration=x[:, :30])
    for calibration in forms:
        got = block.quantize("int8", calibration=calibration)
        for site in SITES:
            factors = (getattr(each, site).input_format.premultiply for each in (got, clean))
            assert_allclose(*factors, rtol=0.02)


def test_layers_take_recipes_of_their_own(run):
    blocks, x = make_blocks(4), tokens()
    recipe = dataclasses.replace(jk.Recipe.named("fp8"), layers={0: jk.Recipe(), -1: "int8"})
    quantized = jk.quantize_blocks(blocks, recipe)
    assert [block.qkv.weight.dtype for block in quantized] == [BF16, FP8, FP8, INT8]
    got = run(stack, quantized, x)
    assert relative_error(got, expected(blocks, x)) < 0.05

    assert_array_equal(exact(run(stack, jk.StackedBlocks.of(quantized), x)), exact(got))


@pytest.mark.parametrize("recipe", ["fp8", "int8", jk.Recipe(oracles.grouped("int4", 32))])
def test_a_cpu_holds_few_weights_in_float32_at_once(recipe):
    def memory(count):
        blocks = jax.device_get(jk.StackedBlocks.of(jk.quantize_blocks(make_blocks(count), recipe)))
        with jax.default_device("cpu"):
            program = stack.lower(blocks, np.ones((1, 1, 64), np.float32)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(6) < 1.5 * memory(1)


def test_stacked_blocks_are_a_sequence():
    blocks = make_blocks(4)
    recipe = dataclasses.replace(jk.Recipe.named("fp8"), layers={0: jk.Recipe(), -1: "int8"})
    quantized = jk.quantize_blocks(blocks, recipe)
    stacked = jk.StackedBlocks.of(quantized)
    assert (len(stacked), stacked.counts) == (4, (1, 2, 1))
    assert_array_equal(exact(stacked[-2].qkv.weight), exact(quantized[2].qkv.weight))
    assert [block.qkv.weight.dtype for block in stacked[::-2]] == [INT8, FP8]
    assert [len(joined) for joined in (stacked + stacked, blocks[:1] + stacked)] == [8, 5]
    assert jax.eval_shape(lambda: stacked)[1].qkv.weight.shape == (192, 64)
    assert jax.tree.map(lambda _: "label", stacked)[2].qkv.bias == "label"


@pytest.mark.parametrize(
    ("recipe", "calibration", "message"),
    [
        ("mixed", None, "calibration is needed"),
        (jk.Recipe(residual=INT8, scales="calibrated"), None, "calibration is needed"),
        (jk.Recipe(layers={1: "mixed"}), None, "calibration is needed"),
        (jk.Recipe(layers={2: "fp8"}), None, "one of 2 blocks', got 2"),
        ("int8", [], "at least one real token"),
        ("int8", (np.ones((1, 2, 64)), np.zeros((1, 2), bool)), "at least one real token"),
        ("int8", np.full((1, 2, 64), np.inf), "NaN or infinity in layer 0"),
        ("int8", np.ones((1, 2, 32)), "the blocks' width"),
        ("int8", (np.ones((1, 2, 64)), np.ones((1, 2))), "padding_mask must be boolean"),
        ("int8", ["text"], "a batch in calibration must be"),
        ("int8", 3, "calibration must hold"),
    ],
)
def test_calibration_or_layers_that_do_not_fit(recipe, calibration, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.quantize_blocks(make_blocks(2), recipe, calibration=calibration)
