"""One encoder in each precision, measured beside plain JAX."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import codec, models, table
from jaxkern.block import Block, Norm
from jaxkern.demo import measure, plain
from jaxkern.explanation import Explanation, explain
from jaxkern.models import Model
from jaxkern.models.model import in_dtype


class Measurement(NamedTuple):
    name: str
    steps: Explanation
    error: float  # Against float32, over the real tokens.
    seconds: float
    compile_seconds: float


def generated(layers: int, hidden: int, heads: int, vocabulary: int = 30522) -> Model:
    """A BERT with random weights."""
    *block_keys, key = jax.random.split(jax.random.key(0), layers + 1)
    tables = 0.02 * jax.random.normal(key, (vocabulary + 512 + 2, hidden))
    words, positions, token_types = jnp.split(tables, [vocabulary, vocabulary + 512])
    blocks = [Block.init(k, hidden, heads, 4 * hidden, epsilon=1e-12) for k in block_keys]
    return Model(words, positions, token_types, Norm(jnp.ones(hidden), jnp.zeros(hidden)), blocks)


@jax.jit
def encode(model: Model, ids: jax.Array, real: jax.Array) -> jax.Array:
    return model(ids, real)


def compare(model: Model, ids: np.ndarray, real: np.ndarray, duration: float) -> list[Measurement]:
    """Plain JAX first, then jaxkern in each precision. Padding must be on the right."""
    batch = jnp.asarray(ids), jnp.asarray(real)
    with jax.default_matmul_precision("float32"):
        truth = in_dtype(model, jnp.float32)(*batch, implementation="xla")

    def measured(name: str, f: Any, *args: Any) -> Measurement:
        compiling = measure.compile_seconds(f, *args)
        error = float(codec.relative_error(f(*args), truth, real[..., None]))
        seconds = measure.wall_seconds(f, *args, duration=duration)
        return Measurement(name, explain(f, *args), error, seconds, compiling)

    halved = plain.cast(model)
    lengths = None if real.all() else jnp.asarray(real.sum(axis=-1), jnp.int32)
    variants = {"bfloat16": halved} | {r: models.quantize(model, r) for r in ("int8", "fp8")}
    return [
        measured("plain JAX, bfloat16", jax.jit(plain.encode), halved, batch[0], lengths),
        *(measured(f"jaxkern, {name}", encode, each, *batch) for name, each in variants.items()),
    ]


def kernel_count(steps: Explanation) -> str:
    return (
        f"{sum(step.implementation == 'cuda' for step in steps)} of {len(steps)}" if steps else ""
    )


def report(measurements: Sequence[Measurement]) -> str:
    baseline = measurements[0].seconds
    rows = [
        (
            m.name,
            kernel_count(m.steps),
            f"{m.error:.2%}",
            f"{m.seconds * 1e3:.3f}",
            f"{baseline / m.seconds:.2f}x",
            f"{m.compile_seconds:.1f}",
        )
        for m in measurements
    ]
    header = ("", "ops as kernels", "error against float32", "ms", "speed", "s to compile")
    return table.as_text(header, rows)
