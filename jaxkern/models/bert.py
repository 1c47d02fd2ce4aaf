"""Maps a BERT checkpoint onto a `Model`."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern import checks
from jaxkern.block import Block, Dense, Norm
from jaxkern.checks import Shape
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.model import Model

_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# What transformers assumes for a key that config.json leaves out.
_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
    "is_decoder": False,
}


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = _DEFAULTS | checkpoint.config
    where = checkpoint.folder / "config.json"
    checks.one_of(f"model_type in {where}", config.get("model_type"), ["bert"])
    checks.one_of(f"hidden_act in {where}", config["hidden_act"], list(_ACTIVATIONS))
    for key, default in _DEFAULTS.items():
        if type(default) is int:
            checks.whole(f"{key} in {where}", config[key])
    position_type = config["position_embedding_type"]
    checks.one_of(f"position_embedding_type in {where}", position_type, ["absolute"])
    for key in ("add_cross_attention", "pruned_heads", "quantization_config"):
        if config.get(key):
            raise ValueError(f"{where} sets {key}, which jaxkern does not support")
    return config


class _Weights:
    """A checkpoint's tensors, under the names that a bare BertModel has today."""

    def __init__(self, checkpoint: Checkpoint, dtype: np.dtype) -> None:
        self._folder, self._dtype = checkpoint.folder, dtype
        self._tensors = {
            name.removeprefix("bert.")
            .replace(".gamma", ".weight")
            .replace(".beta", ".bias"): tensor
            for name, tensor in checkpoint.tensors().items()
        }

    def joined(self, names: list[str], shape: Shape) -> jax.Array:
        """Tensors of one shape, one after the other along their first axis."""
        for name in names:
            if name not in self._tensors:
                raise ValueError(f"the checkpoint in {self._folder} has no tensor {name}")
            checks.shape(name, self._tensors[name].shape, shape, "from config.json")
            checks.dtype(name, self._tensors[name].dtype, (*checks.FLOATS, np.dtype(np.float64)))
        return jnp.asarray(np.concatenate([self._tensors[n].astype(self._dtype) for n in names]))

    def dense(self, shape: Shape, *names: str) -> Dense:
        weight = self.joined([f"{name}.weight" for name in names], shape)
        return Dense(weight, self.joined([f"{name}.bias" for name in names], shape[:1]))

    def norm(self, width: int, name: str) -> Norm:
        gamma, beta = (self.joined([f"{name}.LayerNorm.{p}"], (width,)) for p in ("weight", "bias"))
        return Norm(gamma, beta)


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike = jnp.bfloat16,
    param_dtype: DTypeLike = jnp.float32,
) -> Model:
    """Loads the encoder of a BERT checkpoint in safetensors, without its pooler or head.

    Args:
        name_or_folder: A folder, or else a name on the Hugging Face Hub.
        dtype: The dtype to compute in.
        param_dtype: The dtype to store weights in. Where it differs from `dtype`, a model that is
            not quantized casts its weights on every call.
    """
    dtype = checks.dtype("dtype", dtype, checks.FLOATS)
    param_dtype = checks.dtype("param_dtype", param_dtype, checks.FLOATS)
    checkpoint = Checkpoint(name_or_folder)
    config = _config(checkpoint)
    weights = _Weights(checkpoint, param_dtype)
    hidden, mlp = config["hidden_size"], config["intermediate_size"]

    def table(name: str, size: str) -> jax.Array:
        return weights.joined([f"embeddings.{name}_embeddings.weight"], (config[size], hidden))

    def block(layer: str) -> Block:
        qkv = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        return Block(
            qkv=weights.dense((hidden, hidden), *qkv),
            attention_out=weights.dense((hidden, hidden), f"{layer}.attention.output.dense"),
            mlp_in=weights.dense((mlp, hidden), f"{layer}.intermediate.dense"),
            mlp_out=weights.dense((hidden, mlp), f"{layer}.output.dense"),
            attention_norm=weights.norm(hidden, f"{layer}.attention.output"),
            mlp_norm=weights.norm(hidden, f"{layer}.output"),
            num_heads=config["num_attention_heads"],
            is_causal=config["is_decoder"],
            epsilon=config["layer_norm_eps"],
            activation=_ACTIVATIONS[config["hidden_act"]],
            dtype=dtype,
        )

    return Model(
        words=table("word", "vocab_size"),
        positions=table("position", "max_position_embeddings"),
        token_types=table("token_type", "type_vocab_size"),
        embedding_norm=weights.norm(hidden, "embeddings"),
        blocks=[block(f"encoder.layer.{i}") for i in range(config["num_hidden_layers"])],
        tokenizer=checkpoint.tokenizer(config["max_position_embeddings"]),
    )
