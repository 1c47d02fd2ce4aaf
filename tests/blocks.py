"""Small generated blocks, with their input and their result in float64."""

import functools

import jax
import jax.numpy as jnp

import jaxkern as jk
from tests import oracles
from tests.oracles import F16, F32, normal, stored


def make_blocks(count=3, **options):
    """With no parameter left at 0 or 1, and weights large enough for each half to matter."""

    def disturbed(layer, path, leaf):
        name = f"{layer}{jax.tree_util.keystr(path)}"
        return jnp.asarray(("gamma" in name) + normal(name, *leaf.shape, deviation=0.08), F32)

    block = jax.eval_shape(lambda: jk.Block.init(jax.random.key(0), 64, 2, 128, **options))
    return [jax.tree.map_with_path(functools.partial(disturbed, i), block) for i in range(count)]


def expected(blocks, x, **options):
    for block in blocks:
        x = oracles.block(block, x, **options)
    return x


def tokens(kind="bf16"):
    return stored(normal("x", 3, 70, 64), kind)


stack = jax.jit(jk.transformer_stack, static_argnames="implementation")
STYLES = {
    "bert": {},
    "gpt": {"post_norm": False, "is_causal": True, "activation": "gelu_tanh"},
    "rms": {"post_norm": False, "rms": True, "activation": "silu", "dtype": F16},
}
