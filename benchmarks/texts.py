"""Times `embed`, or a cross-encoder's `score`, beside sentence-transformers if it is installed."""

import argparse
import functools
import importlib.metadata
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxkern as jk
from jaxkern import table
from jaxkern.demo.passages import positive, read_passages

_PEER_BATCH_SIZES = (256, 1024)


def distinct(lines: list[str], count: int) -> list[str]:
    """Once the lines are used up, they come again with a number each."""
    lines = list(dict.fromkeys(lines))
    return [*lines[:count], *(f"{lines[i % len(lines)]} {i}" for i in range(len(lines), count))]


def contenders(name: str, model: jk.models.Model) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    scores = isinstance(model.head, jk.models.SequenceHead)
    if importlib.util.find_spec("sentence_transformers"):
        from sentence_transformers import CrossEncoder, SentenceTransformer

        peer = (CrossEncoder if scores else SentenceTransformer)(name)
        peer = peer.half() if peer.device.type == "cuda" else peer
        call = peer.predict if scores else peer.encode
        for size in _PEER_BATCH_SIZES:
            yield (
                f"sentence-transformers, batches of {size}",
                functools.partial(call, batch_size=size),
            )
    job = jk.models.score if scores else jk.models.embed
    for label, variant in (("bfloat16", model), ("fp8", jk.models.quantize(model, "fp8"))):
        yield f"jaxkern, {label}", functools.partial(job, variant, progress=False)


def timed(f: Callable[[Any], Any], inputs: list[Any]) -> tuple[np.ndarray, float, float]:
    """The result, the first call's seconds, and the median of at least three later ones."""
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds[1:]) < 1:
        start = time.perf_counter()
        result = f(inputs)
        seconds.append(time.perf_counter() - start)
    return result.astype(np.float32), seconds[0], statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.texts", description=__doc__)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("text", type=Path, help="UTF-8, a text a line")
    parser.add_argument("counts", nargs="*", type=positive, default=[100_000, 1000, 30, 1])
    arguments = parser.parse_args()
    try:
        lines = read_passages(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    model = jk.models.load(arguments.model)
    calls = list(contenders(arguments.model, model))
    version = importlib.metadata.version("tokenizers")
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, tokenizers {version}")
    for count in arguments.counts:
        texts: list[Any] = distinct(lines, count)
        columns = (
            [texts, texts[::-1]] if isinstance(model.head, jk.models.SequenceHead) else [texts]
        )
        inputs = list(zip(*columns, strict=True)) if len(columns) == 2 else texts
        tokens = model.tokenize(*(c[:: max(count // 1000, 1)] for c in columns))[1].sum(-1).mean()
        figures = {name: timed(f, inputs) for name, f in calls}
        expected = figures[calls[0][0]][0]
        peers = [seconds for name, (*_, seconds) in figures.items() if "jaxkern" not in name]
        rows = [
            (
                name,
                f"{1e3 * first:.1f}",
                f"{1e3 * seconds:.2f}",
                f"{min(peers) / seconds:.2f}x" if peers else "",
                f"{np.linalg.norm(result - expected) / np.linalg.norm(expected):.2%}",
            )
            for name, (result, first, seconds) in figures.items()
        ]
        title = f"{count} of {tokens:.0f} tokens"
        header = (title, "first call, ms", "later, ms", "speed", "off the first row")
        print(f"\n{table.as_text(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
