"""A block whose heads and MLP columns are split over devices, as in Megatron-LM.

The first matmul of each half is split by its outputs and the second by its inputs. So a half needs
one all-reduce, of the second's partial sums. The block may be float or quantized.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

import jaxkern as jk

BATCH, MODEL = "batch", "model"  # The mesh's axes.


def regrouped(block: jk.Block, shards: int) -> jk.Block:
    """With the rows of `qkv` in a new order, so that each shard's Q, K and V are neighbours."""
    if isinstance(block, jk.FakeBlock):
        raise TypeError("block must be float or quantized, got a FakeBlock")
    if block.num_heads % shards:
        raise ValueError(f"{shards} shards must divide the {block.num_heads} heads")
    for weight in (block.attention_out.weight, block.mlp_out.weight):
        size = getattr(weight, "group_size", None)
        if size and weight.shape[1] % (size * shards):
            raise ValueError(f"{shards} shards of {weight} would cut its groups")

    def by_shard(leaf: jax.Array) -> jax.Array:
        if len(leaf) == 1:
            return leaf
        return leaf.reshape(3, shards, -1).swapaxes(0, 1).reshape(leaf.shape)

    weight, bias = jax.tree.map(by_shard, (block.qkv.weight, block.qkv.bias))
    return dataclasses.replace(block, qkv=dataclasses.replace(block.qkv, weight=weight, bias=bias))


def specs(block: jk.Block) -> Any:
    """How each leaf is split. A scale that a whole axis shares is not."""

    def spec(path: Any, leaf: jax.Array) -> PartitionSpec:
        site, field, *_ = (key.name for key in path)
        if site in ("qkv", "mlp_in") and field in ("weight", "bias") and leaf.shape[0] > 1:
            return PartitionSpec(MODEL)
        if site in ("attention_out", "mlp_out"):
            if field == "weight" and leaf.shape[1] > 1:
                return PartitionSpec(None, MODEL)
            if path[-1].name == "premultiply":
                return PartitionSpec(MODEL)
        return PartitionSpec()

    return jax.tree.map_with_path(spec, block)


def _shard(block: jk.Block, x: jax.Array) -> jax.Array:
    """One device's part."""
    fast: Any = {"fast_accumulation": block.fast_accumulation}

    def weight(site: jk.Dense) -> Any:
        is_float = isinstance(site.weight, jax.Array)
        return jnp.asarray(site.weight, block.dtype) if is_float else site.weight

    def attend(x: Any, **options: Any) -> Any:
        heads = block.num_heads // jax.lax.axis_size(MODEL)
        options |= {"num_heads": heads, "is_causal": block.is_causal}
        return jk.multihead_attention(x, weight(block.qkv), block.qkv.bias, **options)

    def activate(x: Any, **options: Any) -> Any:
        site = block.mlp_in
        return jk.linear(x, weight(site), site.bias, activation=block.activation, **options)

    for begin, first, last, norm in (
        (attend, block.qkv, block.attention_out, block.attention_norm),
        (activate, block.mlp_in, block.mlp_out, block.mlp_norm),
    ):
        of_norm: Any = vars(norm) | {"epsilon": block.epsilon, "rms": block.rms}
        if block.post_norm:
            start = jk.quantize(x, first.input_format) if first.input_format else x
        else:
            start = jk.layer_norm(x, **of_norm, out_format=first.input_format)
        inner = begin(start, out_format=last.input_format or block.dtype, **fast)
        total = jax.lax.psum(jk.linear(inner, weight(last), out_format=block.dtype, **fast), MODEL)
        _, x = jk.skip_layer_norm(total, x, **of_norm, bias=last.bias, post_norm=block.post_norm)
    return x


@functools.partial(jax.jit, static_argnames="mesh")
def parallel_block(block: jk.Block, x: jax.Array, mesh: Mesh) -> jax.Array:
    """`transformer_block` for a `regrouped` block. The residual stream stays in floats.

    On Explicit axes, the block must already be sharded as `specs` says, and `x` by its batch.
    """
    by_batch = PartitionSpec(BATCH)
    f = jax.shard_map(_shard, mesh=mesh, in_specs=(specs(block), by_batch), out_specs=by_batch)
    return f(block, x.astype(block.dtype))
