"""Choosing the tokens that a layer sees."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.op import Op, Outputs
from jaxkern.ops import rows
from jaxkern.pytree import node, static
from jaxkern.results import INDICES, Result

MAX_SORTED_TOKENS = 2**19  # kMaxSortedTokens in ffi/tokens/tokens.h


def _pairs_drawback(shape: Shape) -> str | None:
    if shape[-1] <= 2 and math.prod(shape[:-1]) > 1024:
        return "XLA orders many pairs faster, since the kernel gives each row a block"
    return None


@node
class SortTokens(Op):
    indices: jax.Array
    num_tokens: int = static()

    name = "sort_tokens"
    batched = ("indices",)

    def results(self) -> dict[str, Result]:
        return {"out": Result(self.indices.shape, INDICES)}

    def reference(self) -> dict[str, jax.Array]:
        return {"out": jnp.sort(self.indices, stable=False)}

    def obstacle(self, card: Card) -> str | None:
        if self.num_tokens > MAX_SORTED_TOKENS:
            return f"num_tokens is {self.num_tokens}, and the kernel counts up to 2**19"
        return rows.size_obstacle(indices=self.indices)

    def drawback(self, card: Card) -> str | None:
        return _pairs_drawback(self.indices.shape)

    def launch(self, card: Card) -> Outputs:
        operands, batch = {"indices": self.indices}, self.indices.shape[:-1]
        return custom_call(self.name, operands, self.results(), batch, num_tokens=self.num_tokens)


@node
class SampleTokens(Op):
    """Each token has a random ticket. The lowest win, and of equal ones the earlier."""

    tickets: jax.Array
    keep: int = static()

    name = "sample_tokens"
    batched = ("tickets",)

    def results(self) -> dict[str, Result]:
        return {"out": Result((*self.tickets.shape[:-1], self.keep), INDICES)}

    def reference(self) -> dict[str, jax.Array]:
        winners = jnp.argsort(self.tickets, stable=True)[..., : self.keep]
        return {"out": jnp.sort(winners, stable=False)}

    def obstacle(self, card: Card) -> str | None:
        return rows.size_obstacle(tickets=self.tickets)

    def drawback(self, card: Card) -> str | None:
        return _pairs_drawback(self.tickets.shape)

    def launch(self, card: Card) -> Outputs:
        batch = self.tickets.shape[:-1]
        return custom_call(self.name, {"tickets": self.tickets}, self.results(), batch)


@jitted_when_eager
def sort_tokens(
    indices: ArrayLike, num_tokens: int, *, implementation: str | None = None
) -> jax.Array:
    """Sorts integers along the last axis, as `jnp.sort` does, and returns them as int32.

    Args:
        indices: `[..., keep]`.
        num_tokens: The sort counts, and is fast, if the values are in `[0, num_tokens)`. It is
            fastest if those of a row are distinct.
        implementation: As for `quantize`.

    >>> jk.sort_tokens(jnp.array([5, 0, 3]), 8)
    Array([0, 3, 5], dtype=int32)
    """
    wide = checks.wide_integers("indices", indices)
    if checks.exceeds_int32(wide.dtype) and not isinstance(wide, jax.core.Tracer):
        known = np.asarray(wide)
        least, most = int(known.min(initial=0)), int(known.max(initial=0))
        if least < checks.INT32.min or most > checks.INT32.max:
            raise ValueError(f"indices must fit in int32, got values from {least} to {most}")
    op = SortTokens(checks.token_indices(wide), checks.whole("num_tokens", num_tokens))
    return cast(jax.Array, op.bind(implementation)["out"])


@jitted_when_eager
def sample_tokens(
    key: jax.Array,
    shape: int | Sequence[int],
    num_tokens: int,
    keep: int,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """Draws uniform subsets of `range(num_tokens)`, as ascending int32 `[*shape, keep]`.

    A key gives the same indices on every implementation.

    >>> jk.sample_tokens(jax.random.key(0), (12, 32), 2048, 1024).shape
    (12, 32, 1024)
    """
    sizes: Any = shape if isinstance(shape, Sequence) else (shape,)
    shape = tuple(checks.whole("shape", size, 0) for size in sizes)
    num_tokens, keep = checks.whole("num_tokens", num_tokens), checks.whole("keep", keep, 0)
    if keep > num_tokens:
        raise ValueError(f"keep must be at most num_tokens, which is {num_tokens}, got {keep}")
    try:
        tickets = jax.random.bits(key, (*shape, num_tokens), jnp.uint32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one JAX random key, got {key!r}") from error
    return cast(jax.Array, SampleTokens(tickets, keep).bind(implementation)["out"])
