"""Whole models from Hugging Face checkpoints. Files and texts need the `models` extra."""

from jaxkern.models.head import Head, SequenceHead
from jaxkern.models.inspection import Report, SiteError, activations, compare
from jaxkern.models.loading import load
from jaxkern.models.model import Model
from jaxkern.models.pooling import Normalize, Pooling, Projection
from jaxkern.models.quantizing import quantize
from jaxkern.models.saving import save
from jaxkern.models.texts import embed, score

__all__ = [
    "Head",
    "Model",
    "Normalize",
    "Pooling",
    "Projection",
    "Report",
    "SequenceHead",
    "SiteError",
    "activations",
    "compare",
    "embed",
    "load",
    "quantize",
    "save",
    "score",
]
