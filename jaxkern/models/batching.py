"""Turns a stream of texts into batches of few shapes, since each shape is a compile."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jaxkern.models.model import Model, require_known_tokens
from jaxkern.models.tokenizer import Tokenizer, require_texts

Columns = list[list[str]]  # Texts, or the first and the second texts of pairs.

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 4096, 2**20  # A chunk ends once it has either.
_STEP = 32  # Texts to take between checks of that.
_WORKERS = 3  # While one holds the GIL to copy its ids, the others keep the library's threads busy.


class Shapes(NamedTuple):
    """Which shapes of batches suit a device."""

    narrowest: int
    factor: int  # From one width to the next.
    tokens: int  # In a full batch, with padding.
    call_cost: float  # What a call costs beyond its tokens, in tokens.
    batch_size: int | None = None  # Stands in for `tokens`.

    def widths(self, limit: int) -> list[int]:
        ladder = (self.narrowest * self.factor**i for i in itertools.count())
        return [*itertools.takewhile(lambda width: width < limit, ladder), limit]

    def full_rows(self, width: int) -> int:
        return self.batch_size or max(self.tokens // width, 1)

    def rows_for(self, count: int, width: int) -> int:
        """The quickest of three sizes, for texts that do not fill a batch.

        Each size has as many tokens at every width, so that XLA tunes its matmuls only once.
        """
        full = self.full_rows(width)
        return min(
            (full, max(full // 16, 1), 1),
            key=lambda rows: -(-count // rows) * (self.call_cost + rows * width),
        )


class TextBatch(NamedTuple):
    indices: np.ndarray  # Of the leading rows among all texts. Further rows are empty.
    tokens: np.ndarray  # As from `Tokens.padded`.


def arguments(tokens: Any) -> tuple[Any, Any, Any]:
    """A model's `(ids, padding_mask, token_types)` from those of a `TextBatch`."""
    return tokens[0], tokens[0] >= 0, tokens[1] if len(tokens) > 1 else None


def _checked_rows(name: str, items: list[Any], size: int, start: int) -> Columns:
    for index, item in enumerate(items, start):
        is_row = isinstance(item, tuple | list) or np.ndim(item) == 1
        if not is_row or len(item) != size:
            got = f"{len(item)} texts" if is_row else type(item).__name__
            form = "(text, text), or each alone as (text,)" if size == 2 else "(text,)"
            raise TypeError(f"{name} must hold strings as {form}, got {got} at index {index}")
    return [list(column) for column in zip(*items, strict=True)]


def chunks(name: str, items: Iterable[Any], size: int | None) -> Iterator[Columns]:
    """Of bounded size. Each item is a string, or with `size` holds that many."""
    items, start = iter(items), 0
    while True:
        columns: Columns = [[] for _ in range(size or 1)]
        characters = 0
        while len(columns[0]) < _CHUNK_TEXTS and characters < _CHUNK_CHARACTERS:
            if not (some := list(itertools.islice(items, _STEP))):
                break
            parts = _checked_rows(name, some, size, start) if size else [some]
            for column, texts in zip(columns, parts, strict=True):
                require_texts(name, texts, start)
                characters += sum(map(len, texts))
                column += texts
            start += len(some)
        if not columns[0]:
            return
        yield columns


def _mapped_ahead[T](f: Callable[[Any], T], items: Iterator[Any]) -> Iterator[T]:
    """`map` in threads, a few items ahead. Only the caller's own thread advances `items`."""
    first = list(itertools.islice(items, 2))
    if len(first) < 2:
        yield from map(f, first)
        return
    with ThreadPoolExecutor(_WORKERS) as pool:
        futures = (pool.submit(f, item) for item in itertools.chain(first, items))
        pending = collections.deque(itertools.islice(futures, _WORKERS))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()


def _joined(parts: Sequence[TextBatch]) -> TextBatch:
    indices, tokens = zip(*parts, strict=True)
    return TextBatch(np.concatenate(indices), np.concatenate(tokens, axis=1))


def _part(texts: TextBatch, start: int, rows: int) -> TextBatch:
    planes, _, width = texts.tokens.shape
    indices, tokens = texts.indices[start : start + rows], texts.tokens[:, start : start + rows]
    if missing := rows - len(indices):
        tokens = np.concatenate([tokens, np.full((planes, missing, width), -1, np.int32)], axis=1)
    return TextBatch(indices, tokens)


def text_batches(
    model: Model, tokenizer: Tokenizer, texts: Iterator[Columns], shapes: Shapes, prompt: str = ""
) -> Generator[TextBatch]:
    """Each text in the narrowest width that holds it, and each width in one shape."""
    widths = shapes.widths(tokenizer.max_length)
    tokenizer.template(1)  # Or each thread would build the library's tokenizer.

    def by_width(columns: Columns) -> dict[int, TextBatch]:
        first = [prompt + text for text in columns[0]] if prompt else columns[0]
        tokens = tokenizer([first, *columns[1:]])
        require_known_tokens(model, tokens)
        chosen = np.take(widths, np.searchsorted(widths, tokens.lengths))
        return {
            width: TextBatch(np.flatnonzero(rows), tokens.select(rows).padded(width))
            for width in widths
            if (rows := chosen == width).any()
        }

    waiting: dict[int, TextBatch] = {}
    filled, start = set(), 0
    for found in _mapped_ahead(by_width, texts):
        for width, (indices, tokens) in found.items():
            new = TextBatch(start + indices, tokens)
            ready = _joined([waiting.pop(width), new]) if width in waiting else new
            rows = shapes.full_rows(width)
            whole, left = divmod(len(ready.indices), rows)
            for i in range(whole):
                filled.add(width)
                yield _part(ready, i * rows, rows)
            if left:
                waiting[width] = _part(ready, whole * rows, left)
        start += sum(len(part.indices) for part in found.values())
    for width, rest in waiting.items():
        count = len(rest.indices)
        rows = shapes.full_rows(width) if width in filled else shapes.rows_for(count, width)
        for first in range(0, count, rows):
            yield _part(rest, first, rows)
