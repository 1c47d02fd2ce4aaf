"""Whole encoders with generated weights, through `jax.jit` of the public call, with a mask."""

import importlib.util
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import harness
from benchmarks.accuracy import WEIGHT_ONLY
from benchmarks.results import Times
from jaxkern import codec
from jaxkern.demo import encoders, plain

_SIZES = {"base": (12, 768, 12), "large": (24, 1024, 16)}
# The batch, the longest sequence and the shortest.
_BATCHES = {
    "base": [
        (256, 128, 128),
        (256, 128, 32),
        (64, 512, 512),
        (64, 512, 32),
        (16, 128, 32),
        (1, 128, 128),
    ],
    "large": [(64, 384, 384)],
}


def _variants(model: jk.models.Model) -> dict[str, jk.models.Model]:
    ids = np.random.default_rng(1).integers(len(model.words), size=(16, 128))
    return {
        "bfloat16": plain.cast(model),
        "int8": jk.models.quantize(model, "int8"),
        "mixed": jk.models.quantize(model, "mixed", calibration=ids),
        "fp8": jk.models.quantize(model, "fp8"),
        "int4 weights": jk.models.quantize(model, WEIGHT_ONLY["int4 weights, groups of 128"]),
    }


def _check(name: str, got: Any, expected: jax.Array, real: np.ndarray) -> None:
    """Loose for quantized models, whose error on random weights grows with every layer."""
    error = codec.relative_error(got, expected, real[..., None])
    harness.require_close(name, error, 0.05 if name in ("bfloat16", "PyTorch") else 0.5)


def _times(size: str) -> Iterator[tuple[str, dict[str, float]]]:
    random, model = np.random.default_rng(0), encoders.generated(*_SIZES[size])
    variants, cases = _variants(model), []
    has_peer = jax.default_backend() == "gpu" and importlib.util.find_spec("torch")
    if has_peer:
        from benchmarks import pytorch

    with ThreadPoolExecutor() as pool:
        for batch, length, shortest in _BATCHES[size]:
            ids = random.integers(len(model.words), size=(batch, length))
            real = np.arange(length) < random.integers(shortest, length + 1, size=(batch, 1))
            tokens, mask = jnp.asarray(ids), jnp.asarray(real)
            lengths = None if real.all() else mask.sum(axis=-1)
            calls = {"JAX": (plain.encode, variants["bfloat16"], tokens, lengths)}
            calls |= {name: (encoders.encode, m, tokens, mask) for name, m in variants.items()}
            programs = {name: pool.submit(harness.compiled, *call) for name, call in calls.items()}
            cases.append((ids, real, programs))
        peers = [has_peer and real.all() and pytorch.encoder(model, ids) for ids, real, _ in cases]

    for (_, real, futures), peer in zip(cases, peers, strict=True):
        programs = {name: future.result() for name, future in futures.items()}
        outputs = {name: program() for name, program in programs.items()}
        if peer:
            programs["PyTorch"], outputs["PyTorch"] = pytorch.captured(peer)
        for name, output in outputs.items():
            _check(name, output, outputs["JAX"], real)
        times = {name: harness.milliseconds(program) for name, program in programs.items()}
        yield f"BERT-{size}, {harness.batch_name(real)}", times


def times() -> Times:
    return {case: row for size in _SIZES for case, row in _times(size)}
