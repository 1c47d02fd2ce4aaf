from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks import obvious
from benchmarks.harness import Case, normal


def cases() -> Iterator[Case]:
    int8, int4 = jk.Format(jnp.int8), jk.Format(jnp.int4, group_size=128, symmetric=False)
    for rows, width, count, fmt in (
        (128256, 4096, 16384, int8),
        (128256, 4096, 16384, int4),
        (30522, 768, 65536, int8),
        (30522, 1001, 16384, int8),
        (30522, 768, 128, int8),
    ):
        table = jk.quantize(normal(0, rows, width), fmt)
        ids = jax.random.randint(jax.random.key(1), (count,), 0, rows)
        name = f"lookup {count} ids in {fmt.dtype} {rows}x{width}"
        yield Case(name, partial(jk.embedding_lookup), (table, ids), obvious.embedding_lookup)
