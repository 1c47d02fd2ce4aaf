"""Limits on a block's activations that hold for every input.

A norm's result is `gamma * z + beta` with `|z| <= sqrt(width)`, for LayerNorm and for RMSNorm.
"""

import jax
import jax.numpy as jnp

from jaxkern import codec
from jaxkern.block import Block, Dense, Norm


def _terms(norm: Norm) -> tuple[jax.Array, jax.Array]:
    """`gamma * sqrt(width)`, and beta."""
    reach = codec.decode(norm.gamma) * norm.gamma.shape[-1] ** 0.5
    return reach, jnp.zeros_like(reach) if norm.beta is None else codec.decode(norm.beta)


def _of_norm(norm: Norm) -> jax.Array:
    reach, beta = _terms(norm)
    return jnp.abs(reach) + jnp.abs(beta)


def _of_dense(dense: Dense, norm: Norm) -> jax.Array:
    """For each output of a matmul that follows `norm`, by the Cauchy-Schwarz inequality."""
    (reach, beta), weight = _terms(norm), codec.decode(dense.weight)
    centre = (weight * beta).sum(axis=-1) + (0 if dense.bias is None else codec.decode(dense.bias))
    return jnp.linalg.norm(weight * reach, axis=-1) + jnp.abs(centre)


@jax.jit
def input_bounds(block: Block, input_norm: Norm | None) -> dict[str, jax.Array]:
    """The largest magnitude of each site's input, for the sites where it can be proven.

    `input_norm` is the norm whose result enters the block, if there is one.
    """
    before_attention = input_norm if block.post_norm else block.attention_norm
    before_mlp = block.attention_norm if block.post_norm else block.mlp_norm
    # No activation makes a value larger, and attention's result is an average of V.
    channels = {"mlp_in": _of_norm(before_mlp), "mlp_out": _of_dense(block.mlp_in, before_mlp)}
    if before_attention is not None:
        channels["qkv"] = _of_norm(before_attention)
        channels["attention_out"] = jnp.split(_of_dense(block.qkv, before_attention), 3)[2]
    return {site: bounds.max() for site, bounds in channels.items()}
