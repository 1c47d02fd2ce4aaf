"""Text to ids, with a checkpoint's own tokenizer.

The library only splits texts. Its way of cutting a pair takes time and memory with the product of
the two lengths, so they are cut and given their special tokens here.
"""

import array
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from jaxkern.models.extras import extra

_PROBES = ("a", "a a")


def as_items(name: str, value: Any) -> Iterable[Any]:
    """Refuses what would iterate over something other than its contents in order."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value  # Of a table, its rows.
    if isinstance(value, bytes | Mapping | Set) or not np.iterable(value):
        raise TypeError(f"{name} must be a string or hold strings, got {type(value).__name__}")
    return [value] if isinstance(value, str) else value


def require_texts(name: str, texts: Sequence[Any], start: int = 0) -> None:
    """`start` is the index of the first among all of the caller's."""
    for index, text in enumerate(texts, start):
        if not isinstance(text, str):
            raise TypeError(f"{name} must hold strings, got {type(text).__name__} at index {index}")
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"{name} has broken Unicode at index {index}: {error}") from error


def as_texts(name: str, value: Any) -> list[str]:
    texts = list(as_items(name, value))
    require_texts(name, texts)
    return texts


class Tokens(NamedTuple):
    """Sequences, end to end."""

    values: np.ndarray  # int32 [1 or 2, tokens]: the ids, and the types if any may be other than 0.
    lengths: np.ndarray

    def select(self, chosen: np.ndarray) -> "Tokens":
        return Tokens(self.values[:, np.repeat(chosen, self.lengths)], self.lengths[chosen])

    def padded(self, width: int) -> np.ndarray:
        """`[1 or 2, sequences, width]`, with -1 at padding."""
        count, planes = len(self.lengths), len(self.values)
        matrices = np.full((planes, count * width), -1, np.int32)
        matrices[:, _ranges(np.arange(count) * width, self.lengths)] = self.values
        return matrices.reshape(planes, count, width)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The integers of each range, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _kept(lengths: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Of a pair the longer text loses tokens first, and of equal ones the first."""
    if len(lengths) == 1:
        return [np.minimum(lengths[0], room)]
    first, second = lengths
    kept = np.minimum(first, np.maximum(room - second, (room + (first > second)) // 2))
    return [kept, np.minimum(second, room - kept)]


class _Template(NamedTuple):
    """A sample of the tokenizer's output. Around the texts in it are its special tokens."""

    ids: np.ndarray
    types: np.ndarray
    edges: list[int]  # 0, where each text starts and ends, and the sample's length.

    @property
    def special_count(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])


class _Splitter:
    def __init__(self, definition: bytes) -> None:
        tokenizers = extra("tokenizers")
        try:
            library = tokenizers.Tokenizer.from_str(definition.decode())
        except Exception as error:  # It raises nothing more specific.
            raise ValueError(f"the checkpoint's tokenizer is not valid: {error}") from error
        self._library = library.compile() if hasattr(library, "compile") else library  # From 1.0.
        self._encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        self.template = functools.cache(self._template)

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All of their ids with no special tokens, and how many each text has."""
        encodings, ids = self._encode(texts, add_special_tokens=False), array.array("i")
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.frombuffer(ids, np.int32), np.fromiter(map(len, encodings), np.intp, len(texts))

    def _template(self, count: int) -> _Template:
        (sample,) = self._library.encode_batch([_PROBES if count == 2 else _PROBES[0]])
        ids, edges = sample.ids, [0]
        for probe in _PROBES[:count]:
            own = self([probe])[0].tolist()
            starts = [i for i in range(edges[-1], len(ids)) if ids[i : i + len(own)] == own]
            if not (own and starts):
                raise ValueError("the tokenizer's post_processor does not keep its texts in order")
            edges += [starts[0], starts[0] + len(own)]
        values = np.array([ids, sample.type_ids], np.int32)
        return _Template(values[0], values[1], [*edges, len(ids)])


_splitter = functools.lru_cache(maxsize=8)(_Splitter)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Compares by content, so that two loads of a checkpoint share their compiled programs.

    Attributes:
        definition: A tokenizer.json without padding and truncation.
        max_length: The most tokens that a sequence keeps, special ones included.
        has_types: Whether its model takes the token types.
        keeps_end: Whether a long text loses its start instead.
        prompts: Names, each with its text.
        default_prompt: What `embed` and `score` put in front of a text unless told otherwise.
    """

    definition: bytes = dataclasses.field(repr=False)
    max_length: int
    pad_id: int
    has_types: bool = True
    keeps_end: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str = ""

    def template(self, count: int) -> _Template:
        """For that many texts in a sequence. It builds the library's tokenizer once."""
        template = _splitter(self.definition).template(count)
        if template.special_count >= self.max_length:
            raise ValueError(
                f"max_length must exceed the {template.special_count} special tokens, "
                f"got {self.max_length}"
            )
        return template

    def prompt_length(self, prompt: str) -> int:
        """In tokens, with the special ones that precede it."""
        if not prompt:
            return 0
        *_, end, sample_end = self.template(1).edges
        return int(self([[prompt]]).lengths[0]) - (sample_end > end)

    def __call__(self, columns: Sequence[Sequence[str]]) -> Tokens:
        """Takes texts, or the first and the second texts of pairs."""
        template, count = self.template(len(columns)), len(columns[0])
        split_ids, lengths = zip(*map(_splitter(self.definition), columns), strict=True)
        kept = _kept(list(lengths), self.max_length - template.special_count)

        # A sequence is made of pieces of `source`: special tokens and texts, in turn.
        source, end = np.concatenate([template.ids, *split_ids]), len(template.ids)
        starts = np.tile(template.edges[:-1], (count, 1))
        sizes = np.tile(np.diff(template.edges), (count, 1))
        for column, (whole, part) in enumerate(zip(lengths, kept, strict=True)):
            starts[:, 2 * column + 1] = end + np.cumsum(whole) - (part if self.keeps_end else whole)
            sizes[:, 2 * column + 1] = part
            end += whole.sum()
        if self.has_types and template.types.any():
            of_texts = np.repeat(template.types[template.edges[1:-1:2]], list(map(len, split_ids)))
            source = np.stack([source, np.concatenate([template.types, of_texts])])
        places = _ranges(starts.ravel(), sizes.ravel())
        return Tokens(np.atleast_2d(source).take(places, axis=1), sizes.sum(axis=1))
