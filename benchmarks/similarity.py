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
from jaxkern import table
from jaxkern.demo import encoders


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


@jax.jit
def embed(model: jk.models.Model, ids: jax.Array, real: jax.Array) -> jax.Array:
    """The mean over the real tokens, at unit length."""
    total = model(ids, real).astype(jnp.float32).sum(axis=1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.similarity", description=__doc__)
    parser.add_argument("model", help="a BERT checkpoint's name or folder")
    parser.add_argument(
        "pairs", type=Path, help="UTF-8 CSV with no header: sentence,sentence,score"
    )
    arguments = parser.parse_args()
    try:
        sentences, scores = read_pairs(arguments.pairs)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{arguments.pairs}: {error}")

    model = jk.models.load(arguments.model)
    ids, real, _ = model.tokenize(sentences)
    variants = {
        "float32": encoders.in_dtype(model, jnp.float32),
        "bfloat16": model,
        "int8": jk.models.quantize(model, "int8"),
        "fp8": jk.models.quantize(model, "fp8"),
    }
    rows, vectors = [], {}
    for name, variant in variants.items():
        with jax.default_matmul_precision("float32"):
            batches = (slice(start, start + 500) for start in range(0, len(ids), 500))
            vectors[name] = np.concatenate([embed(variant, ids[b], real[b]) for b in batches])
        spearman = spearmanr((vectors[name][::2] * vectors[name][1::2]).sum(axis=-1), scores)
        cosine = (vectors[name] * vectors["float32"]).sum(axis=-1).mean()
        kernels = encoders.kernel_count(jk.explain(embed, variant, ids, real))
        rows.append((name, kernels, f"{100 * spearman.statistic:.2f}", f"{cosine:.4f}"))
    print(f"{jax.devices()[0].device_kind}, {len(scores)} pairs")
    print(table.as_text(("", "ops as kernels", "Spearman x 100", "cosine to float32"), rows))


if __name__ == "__main__":
    main()
