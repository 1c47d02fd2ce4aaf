"""Quantization-aware training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern.block import SITES
from jaxkern.demo import encoders
from jaxkern.models.model import in_dtype
from tests.blocks import make_blocks, stack, tokens
from tests.oracles import F32, FP8, INT8, exact, grouped, normal, relative_error

AFTER_QKV = dict.fromkeys(SITES[1:], INT8)
# With 8-bit inputs, real blocks round Q, K and V to 16 bits, and that moves later codes.
EXACT_RECIPES = {
    "bounds": jk.Recipe(FP8, dict.fromkeys(SITES[1:], FP8), scales="bound"),
    "smoothed": jk.Recipe(INT8, AFTER_QKV, smooth=True),
    "calibrated": jk.Recipe(INT8, AFTER_QKV, scales="calibrated", residual=INT8),
    "int4 weights": jk.Recipe(grouped("int4-asymmetric", 32), layers={0: jk.Recipe()}),
}


def loss(blocks, x, **options):
    return jnp.sin(jk.transformer_stack(blocks, x, **options).astype(F32)).sum()


def flat(tree):
    return np.concatenate([np.ravel(leaf).astype(F32) for leaf in jax.tree.leaves(tree)])


def distance(fake, real, floats, x):
    """From the real blocks' result, where that of the float ones is at 1."""
    got, expected, unrounded = (stack(each, x) for each in (fake, real, floats))
    return relative_error(got, expected) / relative_error(unrounded, expected)


@pytest.fixture
def on_cpu():
    """Where real blocks multiply in float32 too."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("post_norm", [True, False])
@pytest.mark.parametrize("name", EXACT_RECIPES)
def test_it_rounds_as_the_quantized_blocks_do(on_cpu, name, post_norm):
    blocks, x = make_blocks(2, post_norm=post_norm, dtype=F32), tokens("f32")
    recipe = EXACT_RECIPES[name]
    fake, real = (jk.quantize_blocks(blocks, recipe, calibration=x, fake=f) for f in (True, False))
    assert distance(fake, real, blocks, x) < 0.15


def test_scales_follow_the_parameters_as_they_change(on_cpu):
    blocks, x, recipe = make_blocks(2, dtype=F32), tokens("f32"), EXACT_RECIPES["bounds"]
    trained = jax.tree.map(lambda leaf: leaf * 3, jk.quantize_blocks(blocks, recipe, fake=True))
    floats = [block.plain() for block in trained]
    assert distance(trained, jk.quantize_blocks(trained, recipe), floats, x) < 0.15


def test_an_optimizer_sees_the_float_parameters_and_no_others():
    blocks = make_blocks(2)
    fake = jk.quantize_blocks(blocks, "mixed", calibration=tokens(), fake=True)
    assert list(map(id, jax.tree.leaves(fake))) == list(map(id, jax.tree.leaves(blocks)))
    assert jax.tree.structure([block.plain() for block in fake]) == jax.tree.structure(blocks)


def test_blocks_that_round_alike_share_a_structure():
    first, second = make_blocks(2)
    scales = [jk.Recipe(jk.Format(INT8, scale=scale)) for scale in (0.1, 0.2)]
    recipes = ["fp8", "int8", *scales]
    of_first, of_second = (
        [jax.tree.structure(block.quantize(recipe, fake=True)) for recipe in recipes]
        for block in (first, second)
    )
    assert [of_second.index(structure) for structure in of_first] == [0, 1, 2, 3]


@pytest.mark.parametrize("recipe", ["fp8", "mixed"])
def test_the_gradient_is_near_that_of_floats_and_ignores_padding(run, recipe):
    blocks, lengths = make_blocks(2, post_norm=recipe == "fp8"), np.array([70, 5, 9])
    x = jnp.where(np.arange(70)[:, None] < lengths[:, None, None], tokens(), np.nan)
    fake = jk.quantize_blocks(blocks, recipe, calibration=tokens(), fake=True)
    gradient = jax.jit(jax.grad(loss), static_argnames="implementation")
    got, expected = (run(gradient, each, x, lengths=lengths) for each in (fake, blocks))
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert 0 < relative_error(ours, theirs) < 0.15


def test_a_weight_that_a_static_scale_clamps_gets_no_gradient():
    (block,) = make_blocks(1)
    fake = block.quantize(jk.Recipe(jk.Format(INT8, scale=0.001)), fake=True)
    (gradient,) = jax.jit(jax.grad(loss))([fake], tokens())
    clamped = (block.mlp_in.weight < -0.1285) | (block.mlp_in.weight >= 0.1275)
    assert clamped.any()
    assert_array_equal(gradient.mlp_in.weight == 0, clamped)


def test_it_may_be_made_inside_the_loss():
    def inside(blocks, x):
        return loss(jk.quantize_blocks(blocks, "int8", fake=True), x)

    blocks = make_blocks(1)
    expected = jax.jit(jax.grad(loss))(jk.quantize_blocks(blocks, "int8", fake=True), tokens())
    assert relative_error(flat(jax.jit(jax.grad(inside))(blocks, tokens())), flat(expected)) < 0.01


def test_quantizing_again_keeps_the_calibration_or_takes_a_new_one():
    blocks, old, new = make_blocks(1), tokens(), tokens().at[..., 3].multiply(50)
    fake = jk.quantize_blocks(blocks, "int8", calibration=old, fake=True)
    for given, used in ((None, old), (new, new)):
        got = jk.quantize_blocks(fake, "int8", calibration=given)
        assert_array_equal(flat(got), flat(jk.quantize_blocks(blocks, "int8", calibration=used)))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_calibrating_inside_the_loss_is_an_error(transform):
    def f(blocks):
        return loss(jk.quantize_blocks(blocks, "int8", calibration=tokens(), fake=True), tokens())

    with pytest.raises(TypeError, match="quantize outside jit"):
        transform(f)(make_blocks(1))


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
def test_explicitly_sharded_weights(on_cpu, spec):
    floats, x = make_blocks(2, dtype=F32), normal("x", 4, 10, 64).astype(F32)
    fake = jk.quantize_blocks(floats, "mixed", calibration=x, fake=True)
    mesh = Mesh(jax.devices("cpu"), "x", axis_types=(AxisType.Explicit,))
    gradient = jax.jit(jax.grad(loss))
    with jax.set_mesh(mesh):
        sharded = jax.tree.map(lambda a: jax.device_put(a, spec if a.ndim > 1 else jax.P()), fake)
        got = jax.device_get(gradient(sharded, jax.device_put(x, jax.P("x"))))
    assert relative_error(flat(got), flat(gradient(fake, x))) < 0.02


def test_real_quantizing_inside_the_loss_is_an_error():
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda blocks: loss(jk.quantize_blocks(blocks), tokens()))(make_blocks(1))


def test_a_traced_static_scale_is_an_error():
    def f(scale):
        return make_blocks(1)[0].quantize(jk.Recipe(jk.Format(INT8, scale=scale)), fake=True)

    with pytest.raises(TypeError, match="static scale must be known outside jit"):
        jax.jit(f)(0.1)


@pytest.mark.parametrize("recipe", ["fp8", "mixed"])
def test_a_model(on_cpu, tmp_path, recipe):
    model, ids = in_dtype(encoders.generated(1, 64, 2, 100), F32), np.arange(60).reshape(2, 30)
    fake, real = (jk.models.quantize(model, recipe, calibration=ids, fake=f) for f in (True, False))
    assert_array_equal(flat(fake), flat(model))
    seen, expected = (jk.models.activations(each, ids)[0, "qkv"] for each in (fake, real))
    assert_allclose(seen, exact(expected), atol=1e-5)
    errors = [[s.own_error for s in jk.models.compare(model, each, ids)] for each in (fake, real)]
    assert_allclose(*errors, rtol=0.01)

    after_training = jk.models.quantize(fake, recipe)
    assert_array_equal(after_training(ids), real(ids))
    with pytest.raises(TypeError, match="FakeBlock, which cannot be saved"):
        jk.models.save(fake, tmp_path)
    with pytest.raises(ValueError, match="must have no embedding"):
        jk.models.quantize(model, jk.Recipe(embedding=INT8), fake=True)
