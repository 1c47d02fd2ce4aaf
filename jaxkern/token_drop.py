"""Running a layer on some of each sequence's tokens, as DeepSpeed's random-LTD does."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.meshes import leading, resharded, sharded_as
from jaxkern.ops.tokens import gather_tokens, require_numbers, scatter_tokens


def _real_first(indices: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices with those of real tokens moved to the front, and how many those are."""
    real = (indices >= 0) & (indices < lengths[:, None])
    _, indices = jax.lax.sort((~real, indices), is_stable=True)
    return indices, real.sum(axis=-1, dtype=jnp.int32)


def _of_tokens(
    name: str, value: Any, indices: jax.Array, tokens: Shape, implementation: str | None
) -> jax.Array:
    array = checks.array(name, value)
    require_numbers(name, array)
    if array.shape[:2] not in (tokens, (1, tokens[1])):
        raise ValueError(
            f"{name} must be [batch, length, ...], which starts with {tokens} or "
            f"{(1, tokens[1])}, got {array.shape}"
        )
    if array.shape[0] == tokens[0]:
        return gather_tokens(array, indices, implementation=implementation)
    return _each_sequence(array, indices, axes=(1,), length=tokens[1])


def _of_pairs(name: str, value: Any, indices: jax.Array, tokens: Shape) -> jax.Array:
    array, (batch, length) = checks.array(name, value), tokens
    scores = (batch, array.shape[-3] if array.ndim > 2 else 1, length, length)
    array = array.reshape(
        checks.broadcasts(name, array.shape, scores, "[batch, heads, query, key]")
    )
    axes = tuple(axis for axis in (2, 3) if array.shape[axis] == length)
    return _each_sequence(array, indices, axes, length) if axes else array


def _each_sequence(array: jax.Array, indices: jax.Array, axes: Shape, length: int) -> jax.Array:
    """Gathers along neighbouring `axes`, with no copy of an array that the batch shares."""

    def one(values: jax.Array, places: jax.Array) -> jax.Array:
        index = (*[slice(None)] * (axes[0] - 1), *jnp.ix_(*[places] * len(axes)))
        return values.at[index].get(mode="fill", fill_value=0)

    def gather(values: jax.Array, places: jax.Array) -> jax.Array:
        if len(values) == 1:
            return jax.vmap(one, (None, 0))(values[0], places)
        return jax.vmap(one)(values, places)

    places = jnp.where(indices < 0, length, indices)  # JAX would wrap a negative index.
    # So that the sequences' gradients add up in float32.
    values = array.astype(checks.F32) if array.dtype in checks.FLOATS else array
    return sharded_as(gather, leading(indices, 1))(values, places).astype(array.dtype)


def _named(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a dict by keyword, got {type(value).__name__}")
    return value or {}


def with_token_drop(
    layer: Callable[..., jax.Array],
    x: ArrayLike,
    indices: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    per_token: Mapping[str, Any] | None = None,
    pairwise: Mapping[str, Any] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Returns `x` with the tokens at `indices` replaced by what `layer` makes of them alone.

    Args:
        layer: Called as `layer(part, **extras)`, and returns the shape of `part`. The extras are
            `lengths`, if it is given, and the entries of the two dicts, all for the kept tokens.
        x: `[batch, length, ...]`.
        indices: `[batch, keep]`. A causal layer needs them ascending, as from `sample_tokens`.
        lengths: `[batch]`: how many leading tokens are real.
        per_token: Arrays of shape `[batch or 1, length, ...]`, such as positions or a padding mask.
        pairwise: Masks and biases that broadcast to `[batch, heads, length, length]`. The layer
            gets them with four dimensions.
        implementation: For `gather_tokens` and `scatter_tokens`.

    >>> x, indices = jnp.array([[1, 2, 3]]), jnp.array([[0, 2]])
    >>> jk.with_token_drop(lambda part, add: part + add, x, indices, per_token={"add": 10 * x})
    Array([[11,  2, 33]], dtype=int32)
    """
    x, indices = checks.array("x", x), checks.token_indices(indices)
    if x.ndim < 2 or indices.ndim != 2 or len(indices) != len(x):
        raise ValueError(
            "indices must be [batch, keep] for an x of shape [batch, length, ...], got "
            f"{indices.shape} for {x.shape}"
        )
    per_token, pairwise = _named("per_token", per_token), _named("pairwise", pairwise)
    names = [*per_token, *pairwise, *([] if lengths is None else ["lengths"])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the layer's keywords must differ, got {twice[0]!r} twice")

    tokens, by_batch = x.shape[:2], leading(x, 1)
    indices = resharded(indices, by_batch)
    extras: dict[str, jax.Array | None] = dict.fromkeys(names)
    if (counts := checks.lengths("lengths", lengths, tokens[:1])) is not None:
        counts = resharded(jnp.minimum(counts, tokens[1]), by_batch)
        indices, extras["lengths"] = _real_first(indices, counts)
    for name, value in per_token.items():
        if value is not None:
            label = f"per_token[{name!r}]"
            extras[name] = _of_tokens(label, value, indices, tokens, implementation)
    for name, value in pairwise.items():
        if value is not None:
            extras[name] = _of_pairs(f"pairwise[{name!r}]", value, indices, tokens)

    part = gather_tokens(x, indices, implementation=implementation)
    result = checks.array("the layer's result", layer(part, **extras))
    checks.shape("the layer's result", result.shape, part.shape, "that of its input")
    dtype = jnp.result_type(x, result)
    return scatter_tokens(
        x.astype(dtype), result.astype(dtype), indices, implementation=implementation
    )


def keep_schedule(
    step: int | ArrayLike, *, start: int, num_tokens: int, total_steps: int, stages: int = 8
) -> int:
    """How many tokens to keep at a step: from `start` up to `num_tokens` at `total_steps`.

    It rises linearly, in at most `stages` distinct values, because each one is a compile.

    >>> [jk.keep_schedule(n, start=64, num_tokens=128, total_steps=4, stages=3) for n in range(6)]
    [64, 64, 96, 96, 128, 128]
    """
    if isinstance(step, jax.core.Tracer):
        raise TypeError("step must be known outside jit, because the result is a shape")
    if isinstance(step, jax.Array | np.ndarray) and step.ndim == 0:
        step = step.item()
    step, total_steps = checks.whole("step", step, 0), checks.whole("total_steps", total_steps, 0)
    start = checks.whole("start", start)
    num_tokens = checks.whole("num_tokens", num_tokens, start)
    rises = checks.whole("stages", stages, 1 + (start < num_tokens)) - 1
    if step >= total_steps or not rises:
        return num_tokens
    return start + (num_tokens - start) * (step * rises // total_steps) // rises
