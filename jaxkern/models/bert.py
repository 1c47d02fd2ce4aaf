"""Maps checkpoints of BERT, RoBERTa, XLM-RoBERTa and DistilBERT onto a `Model`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxkern.block import Block
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.config import Config
from jaxkern.models.head import Head
from jaxkern.models.model import Model
from jaxkern.models.pooling import Pooling
from jaxkern.models.tasks import Mapped
from jaxkern.models.weights import Weights


class _Settings(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    num_heads: int
    activation: str
    token_types: int = 0
    epsilon: float = 1e-12
    is_causal: bool = False


def _bert_settings(config: Config) -> _Settings:
    config.require(position_embedding_type="absolute")
    return _Settings(
        config.whole("hidden_size", 768),
        config.whole("intermediate_size", 3072),
        config.whole("num_hidden_layers", 12),
        config.whole("num_attention_heads", 12),
        config.activation("hidden_act", "gelu"),
        config.whole("type_vocab_size", 2),
        config.number("layer_norm_eps", 1e-12),
        config.flag("is_decoder", False),
    )


def _distilbert_settings(config: Config) -> _Settings:
    """Sinusoidal positions need nothing here, since they are stored like learned ones."""
    config = config.aliased(
        hidden_size="dim", num_hidden_layers="n_layers", num_attention_heads="n_heads"
    )
    return _Settings(
        config.whole("dim", 768),
        config.whole("hidden_dim", 3072),
        config.whole("n_layers", 6),
        config.whole("n_heads", 12),
        config.activation("activation", "gelu"),
    )


class _BlockNames(NamedTuple):
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_in: str = "intermediate.dense"
    mlp_out: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class _LanguageHead(NamedTuple):
    dense: str
    norm: str
    decoder: str
    bias: str  # Its name if the decoder has none.
    activation: str | None = None  # By default that of the blocks.


class _Classifier(NamedTuple):
    """Two dense layers on the first token."""

    dense: str
    activation: str
    last: str


class Family(NamedTuple):
    """How one of these architectures names things."""

    prefix: str
    head: _LanguageHead
    classifier: _Classifier
    vocabulary: int = 30522  # This and the next are defaults.
    padding_id: int = 0
    skips_padding_id: bool = False  # Whether positions count only the other ids, from after it.
    blocks: _BlockNames = _BlockNames()
    settings: Callable[[Config], _Settings] = _bert_settings

    def rename(self, name: str) -> str:
        """To what a bare encoder calls it today."""
        bare = name.removeprefix(self.prefix)
        return bare.replace(".gamma", ".weight").replace(".beta", ".bias")

    def load(self, checkpoint: Checkpoint, dtype: np.dtype, param_dtype: np.dtype) -> Mapped:
        config = checkpoint.config
        settings = self.settings(config)
        hidden, mlp = settings.hidden, settings.mlp
        vocabulary = config.whole("vocab_size", self.vocabulary)
        padding_id = config.whole("pad_token_id", self.padding_id, least=-1)
        weights = Weights(checkpoint.folder, param_dtype, self.rename)

        def table(name: str, rows: int) -> jax.Array:
            return weights.array((rows, hidden), f"embeddings.{name}_embeddings.weight")

        def block(index: int) -> Block:
            names, layer = self.blocks, f"{self.blocks.layers}.{index}."
            return Block(
                qkv=weights.dense((hidden, hidden), *(layer + name for name in names.qkv)),
                attention_out=weights.dense((hidden, hidden), layer + names.attention_out),
                mlp_in=weights.dense((mlp, hidden), layer + names.mlp_in),
                mlp_out=weights.dense((hidden, mlp), layer + names.mlp_out),
                attention_norm=weights.norm(hidden, layer + names.attention_norm),
                mlp_norm=weights.norm(hidden, layer + names.mlp_norm),
                num_heads=settings.num_heads,
                is_causal=settings.is_causal,
                epsilon=settings.epsilon,
                activation=settings.activation,
                dtype=dtype,
            )

        tied_names = "embeddings.word_embeddings.weight", f"{self.head.decoder}.weight"
        tables = (vocabulary, hidden), *tied_names, config.flag("tie_word_embeddings", True)

        def language_head() -> Head:
            bias = f"{self.head.decoder}.bias"
            return Head(
                transform=weights.dense((hidden, hidden), self.head.dense),
                norm=weights.norm(hidden, self.head.norm),
                weight=weights.decoder(*tables),
                bias=weights.array((vocabulary,), bias if bias in weights else self.head.bias),
                activation=self.head.activation or settings.activation,
            )

        def sequence_pooling() -> Pooling:
            dense, activation, last = self.classifier
            first = weights.projection(hidden, dense, activation)
            return Pooling((first, weights.projection(len(first.weight), last)), ("cls",))

        model = Model(
            words=weights.words(*tables),
            positions=table("position", config.whole("max_position_embeddings", 512)),
            token_types=table("token_type", settings.token_types) if settings.token_types else None,
            embedding_norm=weights.norm(hidden, "embeddings.LayerNorm"),
            blocks=list(map(block, range(settings.layers))),
            skipped_id=padding_id if self.skips_padding_id else None,
        )
        return Mapped(model, weights, padding_id, language_head, sequence_pooling)


BERT = Family(
    "bert.",
    _LanguageHead(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions.bias",
    ),
    _Classifier("pooler.dense", "tanh", "classifier"),
)
ROBERTA = Family(
    "roberta.",
    _LanguageHead(
        "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias", "gelu_erf"
    ),
    _Classifier("classifier.dense", "tanh", "classifier.out_proj"),
    vocabulary=50265,
    padding_id=1,
    skips_padding_id=True,
)
XLM_ROBERTA = ROBERTA._replace(vocabulary=30522)
DISTILBERT = Family(
    "distilbert.",
    _LanguageHead("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"),
    _Classifier("pre_classifier", "relu", "classifier"),
    blocks=_BlockNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    settings=_distilbert_settings,
)
