"""Chooses the head that a checkpoint carries, and reads the parts that all architectures share."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxkern.models.checkpoint import Checkpoint
from jaxkern.models.config import Config
from jaxkern.models.head import Head, SequenceHead
from jaxkern.models.model import Model
from jaxkern.models.modules import is_cross_encoder, read_modules
from jaxkern.models.pooling import Pooling, Projection
from jaxkern.models.weights import Weights

_LANGUAGE_MODELS = ("MaskedLM", "CausalLM", "LMHeadModel", "PreTraining")
_CLASSIFIERS = ("classifier", "classifier.out_proj", "score", "qa_outputs")


class Mapped(NamedTuple):
    """What an architecture makes of a checkpoint. Each function reads a head."""

    model: Model  # Without a head, a tokenizer and a pooling of its own.
    weights: Weights
    padding_id: int
    language_head: Callable[[], Head]
    sequence_pooling: Callable[[], Pooling]
    ignored_id: int | None = None  # As in `SequenceHead`.


def _labels(config: Config, count: int) -> tuple[str, ...]:
    names = config.section("id2label").values
    return tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count))


def _sequence_head(
    checkpoint: Checkpoint, pooling: Pooling, ignored_id: int | None
) -> SequenceHead:
    projections = [stage for stage in pooling.stages if isinstance(stage, Projection)]
    if not projections:
        raise ValueError("modules.json has no Dense module to give the scores")
    config, count = checkpoint.config, len(projections[-1].weight)
    places = (
        (checkpoint.pipeline_config, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    named = (place.torch_activation(key) for place, key in places if key in place)
    activation = next(named, "sigmoid" if count == 1 else None)
    return SequenceHead(pooling, _labels(config, count), activation, ignored_id)


def read_head(checkpoint: Checkpoint, mapped: Mapped, param_dtype: np.dtype) -> Head | SequenceHead:
    """By `architectures`, since the classifiers of different tasks have the same tensors."""
    config, model, weights = checkpoint.config, mapped.model, mapped.weights
    hidden = model.words.shape[1]
    architectures = config.get("architectures", list, [])
    task = str(architectures[0]).rpartition("For")[2] if architectures else None

    if is_cross_encoder(checkpoint) and len(checkpoint.modules) > 1:
        return _sequence_head(
            checkpoint, read_modules(checkpoint, hidden, param_dtype, "scores"), None
        )
    if task == "SequenceClassification":
        return _sequence_head(checkpoint, mapped.sequence_pooling(), mapped.ignored_id)
    if task == "TokenClassification":
        last = weights.projection(hidden, "classifier")
        return Head(last.weight, last.bias, labels=_labels(config, len(last.weight)))
    if task == "QuestionAnswering":
        spans = weights.dense((2, hidden), "qa_outputs")
        return Head(cast(jax.Array, spans.weight), spans.bias, labels=("start", "end"))

    is_language_model = task is not None and task.endswith(_LANGUAGE_MODELS)
    if not is_language_model and any(f"{name}.weight" in weights for name in _CLASSIFIERS):
        raise ValueError(
            f"architectures in {config.path} is {architectures}, and jaxkern runs only classifiers "
            "ForSequenceClassification, ForTokenClassification and ForQuestionAnswering"
        )
    return mapped.language_head()
