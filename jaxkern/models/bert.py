"""Maps checkpoints of BERT and of RoBERTa onto a `Model`."""

from typing import NamedTuple

import jax
import numpy as np

from jaxkern.block import Block
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.head import Head
from jaxkern.models.model import Model, first_position
from jaxkern.models.weights import Config, Weights, head_fields


class Family(NamedTuple):
    prefix: str
    vocabulary: int  # This and the next are defaults.
    padding_id: int
    skips_padding_id: bool  # Whether positions count only the other ids, and start after it.
    head: str
    head_dense: str
    head_norm: str
    head_activation: str | None = None  # By default that of the blocks.

    def rename(self, name: str) -> str:
        """To what a bare encoder calls it today."""
        bare = name.removeprefix(self.prefix)
        return bare.replace(".gamma", ".weight").replace(".beta", ".bias")

    def load(self, checkpoint: Checkpoint, dtype: np.dtype, param_dtype: np.dtype) -> Model:
        config = Config(checkpoint)
        config.require(position_embedding_type="absolute")
        hidden, mlp = config.whole("hidden_size", 768), config.whole("intermediate_size", 3072)
        vocabulary = config.whole("vocab_size", self.vocabulary)
        positions = config.whole("max_position_embeddings", 512)
        padding_id = config.whole("pad_token_id", self.padding_id, least=-1)
        num_heads = config.whole("num_attention_heads", 12)
        activation = config.activation("hidden_act", "gelu")
        weights = Weights(checkpoint, param_dtype, self.rename)

        def table(name: str, rows: int) -> jax.Array:
            return weights.array((rows, hidden), f"embeddings.{name}_embeddings.weight")

        def block(layer: str) -> Block:
            qkv = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
            return Block(
                qkv=weights.dense((hidden, hidden), *qkv),
                attention_out=weights.dense((hidden, hidden), f"{layer}.attention.output.dense"),
                mlp_in=weights.dense((mlp, hidden), f"{layer}.intermediate.dense"),
                mlp_out=weights.dense((hidden, mlp), f"{layer}.output.dense"),
                attention_norm=weights.norm(hidden, f"{layer}.attention.output.LayerNorm"),
                mlp_norm=weights.norm(hidden, f"{layer}.output.LayerNorm"),
                num_heads=num_heads,
                is_causal=config.flag("is_decoder", False),
                epsilon=config.number("layer_norm_eps", 1e-12),
                activation=activation,
                dtype=dtype,
            )

        shape, tied = (vocabulary, hidden), config.flag("tie_word_embeddings", True)
        names = "embeddings.word_embeddings.weight", f"{self.head}.decoder.weight"

        def head() -> Head:
            bias = f"{self.head}.decoder.bias"
            return Head(
                transform=weights.dense((hidden, hidden), f"{self.head}.{self.head_dense}"),
                norm=weights.norm(hidden, f"{self.head}.{self.head_norm}"),
                weight=weights.decoder(shape, *names, tied),
                bias=weights.array((vocabulary,), bias if bias in weights else f"{self.head}.bias"),
                activation=self.head_activation or activation,
                dtype=dtype,
            )

        skipped_id = padding_id if self.skips_padding_id else None
        return Model(
            words=weights.words(shape, *names, tied),
            positions=table("position", positions),
            token_types=table("token_type", config.whole("type_vocab_size", 2)),
            embedding_norm=weights.norm(hidden, "embeddings.LayerNorm"),
            blocks=[
                block(f"encoder.layer.{i}") for i in range(config.whole("num_hidden_layers", 12))
            ],
            tokenizer=checkpoint.tokenizer(positions - first_position(skipped_id), padding_id),
            skipped_id=skipped_id,
            **head_fields(head),
        )


BERT = Family("bert.", 30522, 0, False, "cls.predictions", "transform.dense", "transform.LayerNorm")
ROBERTA = Family("roberta.", 50265, 1, True, "lm_head", "dense", "layer_norm", "gelu_erf")
