"""Assembles a `Model` from a folder."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxkern import checks
from jaxkern.formats import Format
from jaxkern.models import bert, files, gpt2, saving
from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.model import Model, in_dtype
from jaxkern.models.modules import read_pooling
from jaxkern.models.tasks import Mapped, read_head
from jaxkern.models.tokenizer_files import read_tokenizer
from jaxkern.qarray import QArray

_ARCHITECTURES = {
    "bert": bert.BERT.load,
    "roberta": bert.ROBERTA.load,
    "xlm-roberta": bert.XLM_ROBERTA.load,
    "distilbert": bert.DISTILBERT.load,
    "gpt2": gpt2.load,
}


def _with_parts(model: Model, folder: Path, **readers: Callable[[], Any]) -> Model:
    """A part that is missing or unsupported is an error only for the calls that need it."""
    parts: dict[str, Any] = dict.fromkeys(readers)
    absences = {}
    for name, read in readers.items():
        try:
            parts[name] = read()
        except files.DamagedFile:
            raise
        except (ValueError, TypeError, FileNotFoundError) as error:
            # The reason is saved with the model and keys its programs, so it has no local path.
            reason = str(error).replace(f"{folder}{os.sep}", "")
            absences[name] = reason.replace(str(folder), "the checkpoint")
    return dataclasses.replace(model, **parts, absences=tuple(absences.items()))


def _from_checkpoint(folder: Path, dtype: np.dtype, param_dtype: np.dtype) -> Model:
    checkpoint = Checkpoint(folder)
    mapping = checkpoint.config.choice("model_type", None, _ARCHITECTURES)
    checkpoint.config.require(add_cross_attention=False, pruned_heads={}, quantization_config={})
    mapped: Mapped = mapping(checkpoint, dtype, param_dtype)
    model = mapped.model
    checkpoint.config.require(is_causal=model.blocks[0].is_causal)
    return _with_parts(
        model,
        folder,
        head=lambda: read_head(checkpoint, mapped, param_dtype),
        tokenizer=lambda: read_tokenizer(checkpoint, model, mapped.padding_id),
        pooling=lambda: read_pooling(checkpoint, model.words.shape[1], param_dtype),
    )


def _from_saved(folder: Path, dtype: np.dtype | None, param_dtype: np.dtype | None) -> Model:
    if other := saving.other_checkpoint(folder):
        raise ValueError(f"{folder} has two models, {files.SAVED} and {other}; move one out")
    model = saving.read(folder / files.SAVED)
    saved = model.blocks[0].dtype, model.positions.dtype
    wanted = dtype or saved[0], param_dtype or saved[1]
    if wanted == saved:
        return model
    leaves = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, QArray | Format))
    if any(isinstance(leaf, QArray | Format) for leaf in leaves):
        raise ValueError(
            f"{folder} holds a model that was quantized with dtype {saved[0]} and param_dtype "
            f"{saved[1]}, got {wanted[0]} and {wanted[1]}"
        )
    return in_dtype(jax.tree.map(lambda leaf: leaf.astype(wanted[1]), model), wanted[0])


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
) -> Model:
    """Loads BERT, RoBERTa, XLM-RoBERTa, DistilBERT or GPT-2 from safetensors, or what `save` wrote.

    Args:
        name_or_folder: A folder, or else a name on the Hugging Face Hub.
        dtype: The dtype to compute in: by default bfloat16, or that of a saved model.
        param_dtype: The dtype to store weights in: by default float32, or that of a saved model.
            Where it differs from `dtype`, a model that is not quantized casts its weights on every
            call.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2", dtype=jnp.float32)
    """
    computing, storing = (
        None if value is None else checks.dtype(name, value, checks.FLOATS)
        for name, value in (("dtype", dtype), ("param_dtype", param_dtype))
    )
    folder = files.find_folder(name_or_folder).absolute()
    if files.is_present(folder / files.SAVED):
        return _from_saved(folder, computing, storing)
    return _from_checkpoint(folder, computing or checks.BF16, storing or checks.F32)
