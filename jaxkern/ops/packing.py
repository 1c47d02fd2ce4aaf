"""Laying the real tokens of a padded batch out as one matrix."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.op import Op, Outputs
from jaxkern.ops import rows
from jaxkern.ops.tokens import GatherTokens
from jaxkern.pytree import node
from jaxkern.results import INDICES, Result

TILE_ROWS = 128  # kPackedTileRows in ffi/tokens/tokens.h, which has the next two too.
_GROUP = 128
_MAX_LENGTH = 2**23

# On an H100, the fallback is faster beyond either.
_MANY_TOKENS, _MANY_SEQUENCES = 2**15, 2**19


def _shapes(mask: Shape) -> dict[str, Shape]:
    *matrices, batch, length = mask
    return {
        "places": mask,
        "tokens": (*matrices, batch * length),
        "count": tuple(matrices),
        "starts": mask[:-1],
        "lengths": mask[:-1],
        "tiles": (*matrices, batch + 2),
    }


@node
class Packing:
    """Where the real tokens of a `[batch, length]` batch lie among `batch * length` rows.

    They fill the first `count` rows. Each sequence is in one piece and in its own order, but the
    order of the sequences is up to the implementation. All attributes are int32.

    Attributes:
        places: `[batch, length]`: each token's row, or -1 for padding.
        tokens: `[batch * length]`: each row's token in the flattened batch, or -1 from `count` on.
        count: A scalar, for the `lengths` of the norms, the matmuls and `quantize`.
        starts, lengths: `[batch]`: each sequence's first row, and how many rows it has.
        tiles: `[batch + 2]`: the rows in tiles of whole sequences, each of up to
            `max(length, 128)` rows. It has their number, each one's first row, and then `count`.

    >>> packing = jk.pack_tokens(jnp.array([[1, 0, 0], [1, 1, 0]]))
    >>> packing.unpack(packing.pack(jnp.full((2, 3), 7))).tolist()
    [[7, 0, 0], [7, 7, 0]]
    """

    places: jax.Array
    tokens: jax.Array
    count: jax.Array
    starts: jax.Array
    lengths: jax.Array
    tiles: jax.Array

    @jitted_when_eager
    def pack(self, x: ArrayLike) -> jax.Array:
        """`[batch, length, ...]` to `[batch * length, ...]`, with zeros from `count` on."""
        return _move(x, self.places, self.tokens, "[batch, length]")

    @jitted_when_eager
    def unpack(self, x: ArrayLike) -> jax.Array:
        """`[batch * length, ...]` to `[batch, length, ...]`, with zeros at padding."""
        return _move(x, self.tokens, self.places, "[batch * length]")


def _move(x: Any, old: jax.Array, new: jax.Array, layout: str) -> jax.Array:
    """In `jnp`, so that XLA fuses it with what comes before and after, such as pooling."""
    x = checks.array("x", x)
    each = x.shape[old.ndim :]
    checks.shape("x", x.shape, (*old.shape, *each), f"{layout} of the packing first")
    flat = min(old.shape, new.shape, key=len)
    moved = GatherTokens(x.reshape(*flat, *each), new.reshape(flat)).reference()["out"]
    return moved.reshape(*new.shape, *each)


def checked_packing(packing: Any, x: Shape) -> Packing:
    """Checks a packing against the shape of its matrix."""
    if not isinstance(packing, Packing):
        raise TypeError(f"packing must come from pack_tokens, got {type(packing).__name__}")
    fields = {name: checks.integers(f"packing.{name}", a) for name, a in vars(packing).items()}
    checks.rank("packing.places", fields["places"].shape, 2, "[batch, length]")
    for name, shape in _shapes(fields["places"].shape).items():
        checks.shape(f"packing.{name}", fields[name].shape, shape, "as from pack_tokens")
    checks.shape("x", x, (*fields["tokens"].shape, x[-1]), "a row for each token of packing")
    return Packing(**fields)


@node
class PackTokens(Op):
    padding_mask: jax.Array

    name = "pack_tokens"
    batched = ("padding_mask",)

    def results(self) -> dict[str, Result]:
        shapes = _shapes(self.padding_mask.shape)
        return {name: Result(shape, INDICES) for name, shape in shapes.items()}

    def reference(self) -> dict[str, jax.Array]:
        each_matrix: Any = _in_given_order
        for _ in self.padding_mask.shape[:-2]:
            each_matrix = jax.vmap(each_matrix)
        return cast(dict[str, jax.Array], each_matrix(self.padding_mask))

    def obstacle(self, card: Card) -> str | None:
        shape = self.padding_mask.shape
        found = rows.size_obstacle(padding_mask=Result((*shape, 1), INDICES))
        if not found and shape[-1] > _MAX_LENGTH:
            found = f"a sequence has {shape[-1]} tokens, and the kernel takes up to 2**23"
        return found

    def drawback(self, card: Card) -> str | None:
        batch, length = self.padding_mask.shape[-2:]
        if length > _MANY_TOKENS:
            return f"one block would take all {length} tokens of a sequence, so XLA is faster"
        if batch > _MANY_SEQUENCES:
            return f"each warp would add up the groups of {batch} sequences, so XLA is faster"
        return None

    def launch(self, card: Card) -> Outputs:
        mask, results = self.padding_mask, self.results()
        *matrices, batch, _ = mask.shape
        scratch = {
            "in_group": Result((*matrices, batch, 2), INDICES),
            "of_groups": Result((*matrices, -(-batch // _GROUP), 2), INDICES),
        }
        outputs = custom_call(self.name, {"padding_mask": mask}, results | scratch, mask.shape[:-2])
        return {name: outputs[name] for name in results}


def _in_given_order(real: jax.Array) -> dict[str, jax.Array]:
    batch, length = real.shape
    lengths, count = real.sum(axis=-1), real.sum()
    starts = jnp.cumsum(lengths) - lengths
    places = starts[:, None] + jnp.cumsum(real, axis=-1) - 1
    tokens = jnp.full(real.size, -1).at[jnp.where(real, places, real.size).ravel()]
    each = jax.core.max_dim(TILE_ROWS // length, 1)  # The sequences of a tile.
    tiles, tile = -(-batch // each), jnp.arange(batch + 1)
    firsts = jnp.where(tile < tiles, starts.at[tile * each].get(mode="clip"), count)
    return {
        "places": jnp.where(real, places, -1),
        "tokens": tokens.set(jnp.arange(real.size), mode="drop"),
        "count": count,
        "starts": starts,
        "lengths": lengths,
        "tiles": jnp.concatenate([jnp.full(1, tiles, firsts.dtype), firsts]),
    }


@jitted_when_eager
def pack_tokens(padding_mask: ArrayLike, *, implementation: str | None = None) -> Packing:
    """Plans to move a batch's real tokens to the front of one matrix, where kernels stop at them.

    Args:
        padding_mask: `[..., batch, length]`, true at real tokens, in any pattern. Further leading
            dimensions give a matrix each.
        implementation: As for `quantize`.

    >>> packing = jk.pack_tokens(jnp.array([[0, 1, 1], [1, 0, 0]]))
    >>> packing.pack(jnp.array([[10, 11, 12], [20, 21, 22]]))
    Array([11, 12, 20,  0,  0,  0], dtype=int32)
    """
    mask = checks.array("padding_mask", padding_mask)
    if mask.ndim < 2 or mask.size == 0:
        raise ValueError(f"padding_mask must be [batch, length] and not empty, got {mask.shape}")
    op = PackTokens(cast(jax.Array, checks.padding_mask(mask, mask.shape)))
    return Packing(**cast(dict[str, jax.Array], op.bind(implementation)))
