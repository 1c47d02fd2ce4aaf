"""Backward passes alone: what the forward pass saved is ready."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.harness import Case, normal
from jaxkern.block import Norm
from jaxkern.demo import plain


def _pull_back(
    f: Callable[..., Any], cotangent: Any, floats: tuple[Any, ...], *others: Any, **options: Any
) -> Any:
    """XLA drops a forward pass that the gradients do not need."""
    return jax.vjp(lambda *floats: f(*floats, *others, **options), *floats)[1](cotangent)


def _case(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any) -> Case:
    return Case(name, partial(_pull_back, ours), args, partial(_pull_back, theirs))


def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """In bfloat16, XLA would take up to 600 times as long."""
    return table.astype(jnp.float32)[ids].astype(table.dtype)


def _gather(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jax.vmap(lambda x, indices: x.at[indices].get(unique_indices=True))(x, indices)


def _norm(x: jax.Array, gamma: jax.Array, beta: jax.Array) -> jax.Array:
    return plain.layer_norm(x, Norm(gamma, beta), 1e-5)


def cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    for count, rows, width, skews in (
        (65536, 30522, 768, {"uniform": 0, "Zipf": 1, "nearly equal": 5}),
        (16384, 128256, 4096, {"Zipf": 1}),
        (512, 30522, 384, {"uniform": 0}),
    ):
        for name, skew in skews.items():
            odds = np.arange(1.0, rows + 1) ** -skew
            ids = random.permutation(rows)[random.choice(rows, count, p=odds / odds.sum())]
            args = normal(0, count, width), (normal(1, rows, width),), jnp.asarray(ids)
            title = f"{count} {name} ids into {rows}x{width}"
            yield _case(title, jk.embedding_lookup, _look_up, *args)

    kept = jk.sample_tokens(jax.random.key(0), 64, 512, 256)
    args = normal(0, 64, 256, 768), (normal(1, 64, 512, 768),), kept
    yield _case("gather 256 of 64x512x768", jk.gather_tokens, _gather, *args)

    for rows, width in ((65536, 768), (16384, 4096), (30001, 1280), (500000, 128), (128, 768)):
        floats = normal(1, rows, width), normal(2, width), normal(3, width)
        yield _case(f"norm {rows}x{width}", jk.layer_norm, _norm, normal(0, rows, width), floats)

    for batch, length, heads, head_dim, is_causal in (
        (64, 512, 12, 64, False),
        (256, 128, 12, 64, False),
        (8, 2048, 12, 64, True),
        (2, 4096, 16, 128, True),
    ):
        cotangent, *qkv = (normal(i, batch, length, heads, head_dim) for i in range(4))
        title = f"attention and its forward pass, {batch}x{length}x{heads}x{head_dim}"
        library = plain.attention_implementation(head_dim)
        yield _case(
            title + ", causal" * is_causal,
            partial(jk.dot_product_attention, is_causal=is_causal),
            partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation=library),
            cotangent,
            tuple(qkv),
        )
