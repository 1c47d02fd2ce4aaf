"""The fastest encoder that plain JAX gives: bfloat16, one QKV matmul, cuDNN and tanh GELU."""

import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkern import codec, dispatch
from jaxkern.block import Block, Dense, Norm
from jaxkern.models.model import Model, first_position
from jaxkern.ops.activation import ACTIVATIONS


def cast[T: (Model, Block)](model: T) -> T:
    """Do this once, outside the timed function."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), model)


def attention_implementation(head_dim: int) -> typing.Literal["cudnn", "xla"]:
    card = dispatch.local_card() if jax.default_backend() == "gpu" else None
    fits = head_dim % 8 == 0 and head_dim <= (256 if card and card.capability == (9, 0) else 128)
    return "cudnn" if card and card.capability >= (8, 0) and fits else "xla"


def layer_norm(x: jax.Array, norm: Norm, epsilon: float) -> jax.Array:
    normed = jax.nn.standardize(codec.decode(x), epsilon=epsilon) * norm.gamma
    return (normed if norm.beta is None else normed + norm.beta).astype(x.dtype)


def dense(x: jax.Array, site: Dense) -> jax.Array:
    product = jnp.einsum("...k,nk->...n", x, typing.cast(jax.Array, site.weight))
    return product if site.bias is None else product + site.bias


def _attention(block: Block, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    qkv = dense(x, block.qkv).reshape(*x.shape[:2], 3, block.num_heads, -1)
    query, key, value = jnp.unstack(qkv, axis=2)
    attended = jax.nn.dot_product_attention(
        query,
        key,
        value,
        is_causal=block.is_causal,
        key_value_seq_lengths=lengths,
        implementation=attention_implementation(query.shape[-1]),
    )
    return dense(attended.reshape(x.shape), block.attention_out)


def _mlp(block: Block, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    # XLA fuses only the tanh form into its matmul.
    activation = ACTIVATIONS[block.activation.replace("gelu_erf", "gelu_tanh")]
    return dense(activation(dense(x, block.mlp_in)), block.mlp_out)


def stack(blocks: Sequence[Block], x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    for block in blocks:
        for half, norm in ((_attention, block.attention_norm), (_mlp, block.mlp_norm)):
            if block.post_norm:
                x = layer_norm(x + half(block, x, lengths), norm, block.epsilon)
            else:
                x += half(block, layer_norm(x, norm, block.epsilon), lengths)
    return x


def encode(model: Model, ids: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """The last hidden state of a `cast` model. It is arbitrary beyond `lengths`."""
    positions = model.positions[first_position(model.skipped_id) :][: ids.shape[1]]
    x = typing.cast(jax.Array, model.words)[ids] + positions
    if model.token_types is not None:
        x += model.token_types[0]
    epsilon = model.blocks[0].epsilon
    x = layer_norm(x, model.embedding_norm, epsilon) if model.embedding_norm else x
    x = stack(model.blocks, x, lengths)
    return layer_norm(x, model.final_norm, epsilon) if model.final_norm else x
