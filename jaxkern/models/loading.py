"""Chooses the mapping for a checkpoint's architecture."""

import os
from typing import cast

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern import checks
from jaxkern.models import bert, gpt2
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.model import Model
from jaxkern.models.weights import Config

_ARCHITECTURES = {"bert": bert.BERT.load, "roberta": bert.ROBERTA.load, "gpt2": gpt2.load}


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike = jnp.bfloat16,
    param_dtype: DTypeLike = jnp.float32,
) -> Model:
    """Loads BERT, RoBERTa or GPT-2 from safetensors, with its language-model head if it has one.

    Args:
        name_or_folder: A folder, or else a name on the Hugging Face Hub.
        dtype: The dtype to compute in.
        param_dtype: The dtype to store weights in. Where it differs from `dtype`, a model that is
            not quantized casts its weights on every call.
    """
    dtype = checks.dtype("dtype", dtype, checks.FLOATS)
    param_dtype = checks.dtype("param_dtype", param_dtype, checks.FLOATS)
    checkpoint = Checkpoint(name_or_folder)
    mapping = Config(checkpoint).choice("model_type", None, _ARCHITECTURES)
    return cast(Model, mapping(checkpoint, dtype, param_dtype))
