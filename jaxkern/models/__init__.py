"""Whole models from Hugging Face checkpoints. Loading needs the `models` extra."""

from jaxkern.models.bert import load
from jaxkern.models.model import Model, quantize

__all__ = ["Model", "load", "quantize"]
