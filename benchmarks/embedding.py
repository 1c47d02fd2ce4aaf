from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Case, normal
from benchmarks.quantize import restored


def _plain(table: jk.QArray, ids: jax.Array) -> jax.Array:
    return restored(jax.tree.map(lambda leaf: leaf[ids], table))


def cases() -> Iterator[Case]:
    for rows, width, count in ((128256, 4096, 16384), (30522, 768, 65536), (30522, 768, 128)):
        table = jk.quantize(normal(0, rows, width), jnp.int8)
        ids = jax.random.randint(jax.random.key(1), (count,), 0, rows)
        name = f"lookup {count} ids in int8 {rows}x{width}"
        yield Case(name, partial(jk.embedding_lookup), (table, ids), _plain)
