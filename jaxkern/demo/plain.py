"""The fastest encoder that plain JAX gives: bfloat16, one QKV matmul, cuDNN and tanh GELU."""

import typing

import jax
import jax.numpy as jnp

from jaxkern import codec, dispatch
from jaxkern.block import Block, Dense, Norm
from jaxkern.models import Model
from jaxkern.ops.linear import ACTIVATIONS


def cast(model: Model) -> Model:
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


def _block(block: Block, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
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
    x += dense(attended.reshape(x.shape), block.attention_out)
    x = layer_norm(x, block.attention_norm, block.epsilon)
    # XLA fuses only the tanh form into its matmul.
    activation = ACTIVATIONS[block.activation.replace("gelu_erf", "gelu_tanh")]
    x += dense(activation(dense(x, block.mlp_in)), block.mlp_out)
    return layer_norm(x, block.mlp_norm, block.epsilon)


def encode(model: Model, ids: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """The last hidden state of a `cast` model. It is arbitrary beyond `lengths`."""
    x = model.words[ids] + model.positions[: ids.shape[1]] + model.token_types[0]
    x = layer_norm(x, model.embedding_norm, model.blocks[0].epsilon)
    for block in model.blocks:
        x = _block(block, x, lengths)
    return x
