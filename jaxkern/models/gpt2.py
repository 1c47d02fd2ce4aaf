"""Maps a GPT-2 checkpoint onto a `Model`."""

import numpy as np

from jaxkern import checks
from jaxkern.block import Block
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.head import Head
from jaxkern.models.model import Model
from jaxkern.models.pooling import Pooling
from jaxkern.models.tasks import Mapped
from jaxkern.models.weights import Weights


def load(checkpoint: Checkpoint, dtype: np.dtype, param_dtype: np.dtype) -> Mapped:
    config = checkpoint.config.aliased(
        hidden_size="n_embd",
        max_position_embeddings="n_positions",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
    )
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    hidden, positions = config.whole("n_embd", 768), config.whole("n_positions", 1024)
    mlp = config.whole("n_inner", 4 * hidden)
    weights = Weights(
        checkpoint.folder, param_dtype, lambda name: name.removeprefix("transformer.")
    )

    def block(layer: str) -> Block:
        return Block(
            qkv=weights.transposed_dense((3 * hidden, hidden), f"{layer}.attn.c_attn"),
            attention_out=weights.transposed_dense((hidden, hidden), f"{layer}.attn.c_proj"),
            mlp_in=weights.transposed_dense((mlp, hidden), f"{layer}.mlp.c_fc"),
            mlp_out=weights.transposed_dense((hidden, mlp), f"{layer}.mlp.c_proj"),
            attention_norm=weights.norm(hidden, f"{layer}.ln_1"),
            mlp_norm=weights.norm(hidden, f"{layer}.ln_2"),
            num_heads=config.whole("n_head", 12),
            post_norm=False,
            is_causal=True,
            epsilon=config.number("layer_norm_epsilon", 1e-5),
            activation=config.activation("activation_function", "gelu_new"),
            dtype=dtype,
        )

    shape = (config.whole("vocab_size", 50257), hidden)
    tables = shape, "wte.weight", "lm_head.weight", config.flag("tie_word_embeddings", True)

    def language_head() -> Head:
        # A few channels of the last state reach hundreds, and would magnify 16-bit rounding.
        return Head(weights.decoder(*tables), dtype=checks.F32)

    def sequence_pooling() -> Pooling:
        return Pooling((weights.projection(hidden, "score", has_bias=False),), ("lasttoken",))

    model = Model(
        words=weights.words(*tables),
        positions=weights.array((positions, hidden), "wpe.weight"),
        token_types=None,
        embedding_norm=None,
        blocks=[block(f"h.{i}") for i in range(config.whole("n_layer", 12))],
        final_norm=weights.norm(hidden, "ln_f"),
    )
    padding_id = config.whole("pad_token_id", 0, least=-1)
    ignored_id = padding_id if "pad_token_id" in config else None
    return Mapped(model, weights, padding_id, language_head, sequence_pooling, ignored_id)
