from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks import obvious
from benchmarks.harness import Case, normal


def shuffled(rows: int, keep: int, num_tokens: int) -> jax.Array:
    tokens = jnp.tile(jnp.arange(num_tokens), (rows, 1))
    return jax.random.permutation(jax.random.key(0), tokens, axis=1, independent=True)[:, :keep]


def cases() -> Iterator[Case]:
    for rows, keep, num_tokens in ((768, 1024, 2048), (256, 8192, 32768), (5, 77777, 131072)):
        size = f"{rows} rows, {keep} of {num_tokens}"
        sort = partial(jk.sort_tokens, num_tokens=num_tokens)
        indices = shuffled(rows, keep, num_tokens)
        yield Case(f"sort {size}", sort, (indices,), jnp.sort)
        yield Case(f"sort {size}, with repeats", sort, (indices // 2 * 2,), jnp.sort)
        sizes = {"shape": (rows,), "num_tokens": num_tokens, "keep": keep}
        sample, plain = partial(jk.sample_tokens, **sizes), partial(obvious.sample_tokens, **sizes)
        yield Case(f"sample {size}", sample, (jax.random.key(1),), plain)

    for batch, length, width, keep in ((32, 2048, 1024, 1024), (100, 333, 1001, 250)):
        x, indices = normal(0, batch, length, width), jnp.sort(shuffled(batch, keep, length))
        size = f"{keep} of {batch}x{length}x{width}"
        yield Case(f"gather {size}", partial(jk.gather_tokens), (x, indices), obvious.gather_tokens)
        part = normal(1, batch, keep, width)
        yield Case(
            f"scatter {size}",
            partial(jk.scatter_tokens),
            (x, part, indices),
            obvious.scatter_tokens,
        )
