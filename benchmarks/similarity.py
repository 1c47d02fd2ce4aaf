"""Scores sentence embeddings in each precision against rated pairs, such as STS-B's."""

import argparse
import csv
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import spearmanr

import jaxkern as jk
from benchmarks.accuracy import embed, precisions
from jaxkern import table
from jaxkern.demo import encoders
from jaxkern.demo.passages import read_passages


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

    model = jk.models.load(arguments.model)
    ids, real, _ = model.tokenize(sentences)
    exact = ("float32", encoders.in_dtype(model, jnp.float32), "xla")
    rows, vectors = [], {}
    for name, variant, implementation in (exact, *precisions(model, calibration)):
        with jax.default_matmul_precision("float32"):
            batches = (slice(start, start + 500) for start in range(0, len(ids), 500))
            parts = [embed(variant, ids[b], real[b], implementation) for b in batches]
        vectors[name] = np.concatenate(parts)
        spearman = spearmanr((vectors[name][::2] * vectors[name][1::2]).sum(axis=-1), scores)
        cosine = (vectors[name] * vectors["float32"]).sum(axis=-1).mean()
        kernels = encoders.kernel_count(jk.explain(embed, variant, ids, real, implementation))
        rows.append((name, kernels, f"{100 * spearman.statistic:.2f}", f"{cosine:.4f}"))
    print(f"{jax.devices()[0].device_kind}, {len(scores)} pairs")
    print(table.as_text(("", "ops as kernels", "Spearman x 100", "cosine to float32"), rows))


if __name__ == "__main__":
    main()
