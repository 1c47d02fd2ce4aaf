"""Limits on a block's activations that hold for every input.

A norm's result is `gamma * z + beta` with `|z| <= sqrt(width)`, for LayerNorm and for RMSNorm.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern import codec
from jaxkern.block import Block, Dense, Norm
from jaxkern.recipes import READERS


class Ranges(NamedTuple):
    """The largest magnitude in each channel, by site."""

    inputs: dict[str, jax.Array]
    skips: dict[str, jax.Array]  # Of the residual stream that the site's product is added to.


def _terms(norm: Norm) -> tuple[jax.Array, jax.Array]:
    """`gamma * sqrt(width)`, and beta."""
    reach = codec.decode(norm.gamma) * norm.gamma.shape[-1] ** 0.5
    return reach, jnp.zeros_like(reach) if norm.beta is None else codec.decode(norm.beta)


def of_norm(norm: Norm) -> jax.Array:
    reach, beta = _terms(norm)
    return jnp.abs(reach) + jnp.abs(beta)


def _of_dense(dense: Dense, norm: Norm) -> jax.Array:
    """For each output of a matmul that follows `norm`, by the Cauchy-Schwarz inequality."""
    (reach, beta), weight = _terms(norm), codec.decode(dense.weight)
    if dense.input_format and dense.input_format.premultiply is not None:
        weight *= dense.input_format.premultiply
    centre = (weight * beta).sum(axis=-1) + (0 if dense.bias is None else codec.decode(dense.bias))
    return jnp.linalg.norm(weight * reach, axis=-1) + jnp.abs(centre)


def norms_before(block: Block, input_norm: Norm | None) -> dict[str, Norm]:
    """For the sites that read a norm's result. `input_norm` is the one before the block, if any."""
    norms = (
        (input_norm, block.attention_norm)
        if block.post_norm
        else (block.attention_norm, block.mlp_norm)
    )
    return {site: norm for site, norm in zip(("qkv", "mlp_in"), norms, strict=True) if norm}


@jax.jit
def proven_ranges(block: Block, input_norm: Norm | None) -> Ranges:
    """For the sites where they can be proven."""
    norms = norms_before(block, input_norm)
    channels = {site: of_norm(norm) for site, norm in norms.items()}
    # No activation makes a value larger, and attention's result is an average of V.
    channels["mlp_out"] = _of_dense(block.mlp_in, norms["mlp_in"])
    if "qkv" in norms:
        channels["attention_out"] = jnp.split(_of_dense(block.qkv, norms["qkv"]), 3)[2]
    # Only a post-norm block's residual stream is the result of a norm.
    normed = channels.keys() if block.post_norm else ()
    skips = {site: channels[reader] for site, reader in READERS.items() if reader in normed}
    return Ranges(channels, skips)
