"""Texts in, answers out."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks, dispatch
from jaxkern.explanation import explain
from jaxkern.models.batching import Shapes, TextBatch, arguments, chunks, text_batches
from jaxkern.models.extras import extra
from jaxkern.models.head import SequenceHead
from jaxkern.models.model import Model, most_tokens, part_of, require_model
from jaxkern.models.pooling import activate
from jaxkern.models.tokenizer import Tokenizer, as_items, require_texts

# Kernels stop at the real tokens, so a wide batch costs little. Up to 128, attention is fused.
_FOR_HOPPER = Shapes(narrowest=128, factor=4, tokens=2**17, call_cost=2**16)
# Another card may have only a few GB.
_FOR_KERNELS = _FOR_HOPPER._replace(tokens=2**15, call_cost=2**14)
_FOR_ACCELERATORS = Shapes(narrowest=32, factor=2, tokens=2**15, call_cost=2**12)
_FOR_CPUS = Shapes(narrowest=16, factor=2, tokens=2**11, call_cost=2**5)
_IN_FLIGHT = 4  # Batches that the device may be ahead of the host.
_SECONDS_WITHOUT_BAR = 2


@functools.lru_cache(maxsize=32)
def _runs_on_kernels(
    tree: Any, types: tuple[Any, ...], implementation: str | None, card: dispatch.Card
) -> bool:
    """`card` is the target, and is there for the cache."""
    model = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types])
    ids = np.zeros((256, 1), np.int32)  # Some kernels are the default only with many rows.
    steps = explain(Model.__call__, model, ids, implementation=implementation, platform="cuda")
    return all(step.implementation == "cuda" for step in steps)


def _shapes(model: Model, implementation: str | None) -> Shapes:
    platform = dispatch.platform_of(model)
    if platform != "cuda":
        return _FOR_CPUS if platform == "cpu" else _FOR_ACCELERATORS
    leaves, tree = jax.tree.flatten(model)
    card = dispatch.target_card()
    if not _runs_on_kernels(tree, tuple(map(jax.typeof, leaves)), implementation, card):
        return _FOR_ACCELERATORS
    return _FOR_HOPPER if card.is_hopper else _FOR_KERNELS


def _true_float32(model: Model) -> contextlib.AbstractContextManager[Any]:
    """A GPU would round a float32 model's operands to TF32. The caller's own setting holds."""
    if model.blocks[0].dtype != checks.F32 or jax.default_matmul_precision.value:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("float32")


@functools.partial(jax.jit, static_argnames="implementation")
def _vectors(model: Model, tokens: Any, skipped: Any, implementation: str | None) -> jax.Array:
    ids, real, types = arguments(tokens)
    counted = real if skipped is None else real & (jnp.arange(ids.shape[1]) >= skipped)
    with _true_float32(model):
        hidden = model(ids, real, types, implementation=implementation)
        return part_of(model, "pooling")(hidden, counted, implementation=implementation)


@functools.partial(jax.jit, static_argnames="implementation")
def _scores(model: Model, tokens: Any, implementation: str | None) -> jax.Array:
    with _true_float32(model):
        logits = model.logits(*arguments(tokens), implementation=implementation)
    scores = activate(logits, cast(SequenceHead, model.head).activation)
    return scores[:, 0] if scores.shape[1] == 1 else scores


def _finished(
    run: Callable[[np.ndarray], jax.Array], batches: Iterator[TextBatch]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each batch's indices and rows, while the device works on the following ones."""

    def started(batch: TextBatch) -> tuple[np.ndarray, jax.Array]:
        rows = run(batch.tokens)
        rows.copy_to_host_async()
        return batch.indices, rows

    calls = map(started, batches)
    running = collections.deque(itertools.islice(calls, _IN_FLIGHT))
    while running:
        indices, rows = running.popleft()
        running.extend(itertools.islice(calls, 1))
        yield indices, np.asarray(rows)[: len(indices)]


def _in_order(
    run: Callable[[np.ndarray], jax.Array], batches: Generator[TextBatch], hint: int, progress: bool
) -> np.ndarray:
    """`hint` is the likely number of texts, or 0."""
    result, count, bar = None, 0, None
    with contextlib.closing(batches), contextlib.ExitStack() as stack:
        if checks.flag("progress", progress) and hint != 1:
            options = {"unit": " texts", "delay": _SECONDS_WITHOUT_BAR, "leave": False}
            bar = stack.enter_context(extra("tqdm").tqdm(total=hint or None, **options))
        for indices, rows in _finished(run, batches):
            if result is None:
                result = np.empty((hint, *rows.shape[1:]), np.float32)
            if (count := max(count, indices[-1] + 1)) > len(result):
                result.resize((count + count // 8, *rows.shape[1:]), refcheck=False)
            result[indices] = rows
            if bar is not None:
                bar.update(len(indices))
    if result is None:
        each = jax.eval_shape(run, np.zeros((1, 1, 1), np.int32)).shape[1:]
        return np.empty((0, *each), np.float32)
    result.resize((count, *result.shape[1:]), refcheck=False)
    return result


def _tokenizer(model: Model, max_length: int | None) -> Tokenizer:
    tokenizer = part_of(model, "tokenizer")
    if max_length is None:
        return tokenizer
    if checks.whole("max_length", max_length) > most_tokens(model):
        raise ValueError(
            f"max_length is {max_length}, and the model has only {most_tokens(model)} positions"
        )
    return dataclasses.replace(tokenizer, max_length=int(max_length))


def _prompt(tokenizer: Tokenizer, prompt: str | None, name: str | None) -> str:
    if name is None:
        prompt = tokenizer.default_prompt if prompt is None else prompt
        require_texts("prompt", [prompt])
        return prompt
    prompts = dict(tokenizer.prompts)
    if prompt is not None:
        raise ValueError(f"give prompt or prompt_name, not both; got {prompt!r} and {name!r}")
    if name not in prompts:
        raise ValueError(
            f"prompt_name must be among the checkpoint's {list(prompts)}, got {name!r}"
        )
    return prompts[name]


def _sized(model: Model, batch_size: int | None, implementation: str | None) -> Shapes:
    size = None if batch_size is None else checks.whole("batch_size", batch_size)
    return _shapes(model, implementation)._replace(batch_size=size)


def embed(
    model: Model,
    texts: str | Iterable[str],
    *,
    prompt: str | None = None,
    prompt_name: str | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    implementation: str | None = None,
) -> np.ndarray:
    """Embeddings by the checkpoint's own modules: float32 `[texts, width]`, in the given order.

    Args:
        texts: Strings, which are read as they are needed. A bare string gives one vector.
        prompt: Text to put in front of each. By default the checkpoint's, if it has a default.
        prompt_name: The name of one of the checkpoint's prompts, instead.
        max_length: The tokens at which a text is cut. By default the checkpoint's limit.
        batch_size: The most texts in a batch. By default it follows the device and their lengths.
        progress: Whether to show a bar once the work has taken two seconds.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> jk.models.embed(model, ["A cat sat on the mat.", "It is raining."]).ndim
    2
    """
    require_model("model", model)
    pooling, tokenizer = part_of(model, "pooling"), _tokenizer(model, max_length)
    prompt = _prompt(tokenizer, prompt, prompt_name)
    skipped = None if pooling.include_prompt else np.int32(tokenizer.prompt_length(prompt))
    items, shapes = as_items("texts", texts), _sized(model, batch_size, implementation)
    vectors = _in_order(
        lambda tokens: _vectors(model, tokens, skipped, implementation),
        text_batches(model, tokenizer, chunks("texts", items, None), shapes, prompt),
        operator.length_hint(items),
        progress,
    )
    return vectors[0] if isinstance(texts, str) else vectors


def score(
    model: Model,
    pairs: Iterable[Sequence[str]],
    *,
    prompt: str | None = None,
    prompt_name: str | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    implementation: str | None = None,
) -> np.ndarray:
    """A cross-encoder's scores through its own activation, in float32 and in the given order.

    They are `[pairs]`, or `[pairs, labels]` if there are several labels.

    Args:
        pairs: Each `(text, text)`, or for a classifier of single texts each `(text,)`. A bare pair
            or string gives one result, without the leading axis.
        prompt, prompt_name, max_length, batch_size, progress: As for `embed`. A prompt precedes
            the first text, and the longer text is cut first.

    >>> model = jk.models.load("cross-encoder/ms-marco-MiniLM-L6-v2")
    >>> jk.models.score(model, [("Where is the cat?", "A cat sat on the mat.")]).shape
    (1,)
    """
    require_model("model", model)
    if not isinstance(part_of(model, "head"), SequenceHead):
        raise ValueError("score needs a sequence classifier, and this model's head is for tokens")
    tokenizer = _tokenizer(model, max_length)
    prompt = _prompt(tokenizer, prompt, prompt_name)
    items = as_items("pairs", pairs)
    hint, rest = operator.length_hint(items), iter(items)
    first = list(itertools.islice(rest, 3))
    is_bare = isinstance(pairs, str) or (len(first) == 2 and all(isinstance(x, str) for x in first))
    if is_bare:
        first, hint = [first], 1
    are_single = first and not isinstance(first[0], str) and operator.length_hint(first[0]) == 1
    columns = chunks("pairs", itertools.chain(first, rest), 1 if are_single else 2)
    scores = _in_order(
        lambda tokens: _scores(model, tokens, implementation),
        text_batches(model, tokenizer, columns, _sized(model, batch_size, implementation), prompt),
        hint,
        progress,
    )
    return scores[0] if is_bare else scores
