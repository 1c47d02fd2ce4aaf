"""Scores embeddings or a cross-encoder in each precision against rated pairs, such as STS-B's."""

import argparse
import csv
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import spearmanr

import jaxkern as jk
from benchmarks.accuracy import precisions
from jaxkern import table
from jaxkern.demo import encoders
from jaxkern.demo.passages import read_passages
from jaxkern.models import Model, SequenceHead
from jaxkern.models.model import in_dtype


def read_pairs(path: Path) -> tuple[list[str], np.ndarray]:
    """The sentences, with each pair's two side by side, and the pairs' scores."""
    sentences, scores = [], []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        for cells in reader:
            row = [cell.strip() for cell in cells]
            if not any(row):
                continue
            try:
                score = float(row[2])
            except (IndexError, ValueError):
                score = math.nan
            if not (math.isfinite(score) and all(row[:2])) or any(row[3:]):
                raise ValueError(
                    f"line {reader.line_num} must be two sentences and a number, separated by "
                    f"commas; got {row}"
                )
            sentences += row[:2]
            scores.append(score)
    if len(set(scores)) < 2:
        raise ValueError("it needs pairs with at least two different scores")
    return sentences, np.array(scores)


def report(model: Model, sentences: list[str], ratings: np.ndarray, calibration: list[str]) -> str:
    ranks_pairs = isinstance(model.head, SequenceHead) and len(model.head.labels) == 1
    pairs = list(zip(sentences[::2], sentences[1::2], strict=True))
    rows, results = [], []
    exact = ("float32", in_dtype(model, jnp.float32), "xla")
    for name, variant, implementation in (exact, *precisions(model, calibration)):
        if ranks_pairs:
            results.append(scores := jk.models.score(variant, pairs, implementation=implementation))
            agreement = spearmanr(scores, results[0]).statistic
        else:
            vectors = jk.models.embed(variant, sentences, implementation=implementation)
            results.append(vectors := vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
            scores = (vectors[::2] * vectors[1::2]).sum(axis=-1)
            agreement = (vectors * results[0]).sum(axis=-1).mean()
        steps = jk.explain(variant, *model.tokenize(sentences), implementation=implementation)
        spearman = 100 * spearmanr(scores, ratings).statistic
        rows.append((name, encoders.kernel_count(steps), f"{spearman:.2f}", f"{agreement:.4f}"))
    last = "Spearman with float32" if ranks_pairs else "cosine to float32"
    return table.as_text(("", "ops as kernels", "Spearman x 100", last), rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.similarity", description=__doc__)
    parser.add_argument("model", help="an encoder's name or folder")
    parser.add_argument(
        "pairs", type=Path, help="UTF-8 CSV with no header: sentence,sentence,score"
    )
    parser.add_argument(
        "--calibration", metavar="FILE", type=Path, help="UTF-8, a passage a line; 32 are used"
    )
    arguments = parser.parse_args()
    try:
        calibration = read_passages(arguments.calibration) if arguments.calibration else []
    except (OSError, ValueError) as error:
        parser.error(str(error))
    calibration = calibration[:: max(len(calibration) // 32, 1)][:32]
    try:
        sentences, scores = read_pairs(arguments.pairs)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{arguments.pairs}: {error}")

    print(f"{jax.devices()[0].device_kind}, {len(scores)} pairs")
    print(report(jk.models.load(arguments.model), sentences, scores, calibration))


if __name__ == "__main__":
    main()
