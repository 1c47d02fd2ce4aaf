"""Whole models from Hugging Face checkpoints. Loading needs the `models` extra."""

from jaxkern.models.head import Head
from jaxkern.models.inspection import Report, SiteError, activations, compare
from jaxkern.models.loading import load
from jaxkern.models.model import Model
from jaxkern.models.quantizing import quantize

__all__ = ["Head", "Model", "Report", "SiteError", "activations", "compare", "load", "quantize"]
