"""Text to ids, with a checkpoint's own tokenizer."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np


def _texts(name: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string or hold strings, got {type(text).__name__}")
    return texts


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Compares by content, so that two loads of a checkpoint share their compiled programs."""

    definition: bytes = dataclasses.field(repr=False)  # tokenizer.json
    max_length: int
    pad_id: int

    @functools.cached_property
    def _encoder(self) -> Any:
        import tokenizers

        # The padding and truncation in a tokenizer.json are whatever its author last used.
        truncation = {
            "max_length": self.max_length,
            "strategy": "LongestFirst",
            "direction": "Right",
            "stride": 0,
        }
        definition = json.loads(self.definition) | {"padding": None, "truncation": truncation}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.

    def __call__(
        self, texts: str | Sequence[str], pairs: str | Sequence[str] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs: list[Any] = _texts("texts", texts)
        if pairs is not None:
            pairs = _texts("pairs", pairs)
            if len(pairs) != len(inputs):
                raise ValueError(
                    f"pairs must have {len(inputs)} texts, like texts; got {len(pairs)}"
                )
            inputs = list(zip(inputs, pairs, strict=True))
        encodings = self._encoder.encode_batch(inputs)

        lengths = np.array([len(encoding) for encoding in encodings], np.int32)
        real = np.arange(lengths.max(initial=1)) < lengths[:, None]
        ids, types = np.full(real.shape, self.pad_id, np.int32), np.zeros(real.shape, np.int32)
        for row, (encoding, length) in enumerate(zip(encodings, lengths, strict=True)):
            ids[row, :length], types[row, :length] = encoding.ids, encoding.type_ids
        return ids, real, types
