"""Runs an encoder in bfloat16, int8 and float8, and compares each with plain JAX."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

from jaxkern import models
from jaxkern.demo import encoders
from jaxkern.demo.passages import positive, read_passages


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxkern", description=__doc__)
    parser.add_argument(
        "--model", metavar="NAME_OR_FOLDER", help="a checkpoint instead of generated weights"
    )
    parser.add_argument("--text", metavar="FILE", type=Path, help="UTF-8, a passage a line")
    parser.add_argument(
        "--batch", type=positive, help="how many sequences to run (256 on a GPU, else 8)"
    )
    arguments = parser.parse_args(argv)
    if (arguments.model is None) != (arguments.text is None):
        parser.error("--model and --text go together")
    return arguments


def _workload(arguments: argparse.Namespace) -> tuple[str, models.Model, np.ndarray, np.ndarray]:
    on_gpu = jax.default_backend() == "gpu"
    batch = arguments.batch or (256 if on_gpu else 8)
    if arguments.model is None:
        model = encoders.generated(12, 768, 12) if on_gpu else encoders.generated(2, 384, 6, 1000)
        ids = np.random.default_rng(0).integers(model.words.shape[0], size=(batch, 128))
        return "generated weights, random tokens", model, ids, np.ones(ids.shape, bool)
    passages = read_passages(arguments.text)
    model = models.load(arguments.model)
    ids, real, _ = model.tokenize(passages[:batch])
    return f"{arguments.model}, the first {len(ids)} of {len(passages)} passages", model, ids, real


def main(argv: list[str] | None = None) -> None:
    arguments = _arguments(argv)
    try:
        source, model, ids, real = _workload(arguments)
    except (OSError, TypeError, ValueError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")

    print(f"Device: {jax.devices()[0].device_kind}, with JAX {jax.__version__}")
    print(f"Model:  {len(model.blocks)} blocks of width {model.words.shape[1]}; {source}")
    print(f"Batch:  {ids.shape[0]} x {ids.shape[1]}, with {real.sum()} real tokens\n", flush=True)
    measurements = encoders.compare(model, ids, real, duration=1.0)
    print(encoders.report(measurements))
    print(f"\nThe ops of {measurements[-1].name}:\n{measurements[-1].steps}")


if __name__ == "__main__":
    main()
