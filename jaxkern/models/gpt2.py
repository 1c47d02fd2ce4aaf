"""Maps a GPT-2 checkpoint onto a `Model`."""

import numpy as np

from jaxkern import checks
from jaxkern.block import Block
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.head import Head
from jaxkern.models.model import Model
from jaxkern.models.weights import Config, Weights, head_fields

_OTHER_HEADS = ("score.weight", "classifier.weight", "qa_outputs.weight")


def load(checkpoint: Checkpoint, dtype: np.dtype, param_dtype: np.dtype) -> Model:
    config = Config(checkpoint)
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    hidden, positions = config.whole("n_embd", 768), config.whole("n_positions", 1024)
    mlp = config.whole("n_inner", 4 * hidden)
    weights = Weights(checkpoint, param_dtype, lambda name: name.removeprefix("transformer."))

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

    def head() -> Head:
        if "lm_head.weight" not in weights and any(name in weights for name in _OTHER_HEADS):
            raise ValueError("the checkpoint has a head for another task")
        # A few channels of the last state reach hundreds, and would magnify 16-bit rounding.
        return Head(weights.decoder(*tables), dtype=checks.F32)

    return Model(
        words=weights.words(*tables),
        positions=weights.array((positions, hidden), "wpe.weight"),
        token_types=None,
        embedding_norm=None,
        blocks=[block(f"h.{i}") for i in range(config.whole("n_layer", 12))],
        tokenizer=checkpoint.tokenizer(positions, config.whole("pad_token_id", 0, least=-1)),
        final_norm=weights.norm(hidden, "ln_f"),
        **head_fields(head),
    )
