"""Custom calls that XLA runs on each shard of a batch, where it would gather their operands.

XLA splits the first `num_batch_dims` dimensions of every array that has as many. So the batch moves
behind unit dimensions, until no shared array reaches it. Handlers count dimensions from the end.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jaxkern.checks import Shape
from jaxkern.meshes import size_without

# In any handler, the buffers that never have the batch.
_SHARED = (
    "weight",
    "table",
    "gamma",
    "beta",
    "bias",
    "offset",
    "traced",
    "column",
    "storage",
    "spare",
)


# While an op is launched: over how many devices XLA may split its batch.
over = jax.make_user_context(1)


def shards(batch: Shape) -> int:
    """A number of equal parts of the flattened batch, each of which can lie on one device."""
    return math.gcd(math.prod(batch), over.value)


def device_count(context: Any) -> int:
    """Over how many devices XLA may still split an operation that is being lowered."""
    axes = context.module_context.axis_context
    if hasattr(axes, "num_devices"):
        return axes.num_devices
    return size_without(axes.mesh, axes.manual_axes)


def is_spread() -> jax.Array:
    """Whether the program runs on several devices. It is a constant once that is lowered."""
    return _is_spread_p.bind()


def _lower_is_spread(context: Any) -> Any:
    return mlir.lower_fun(lambda: [np.bool_(device_count(context) > 1)])(context)


_is_spread_p = Primitive("jaxkern_is_spread")
_is_spread_p.def_impl(lambda: np.False_)
_is_spread_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_is_spread_p, _lower_is_spread)


def has_batch(name: str, shape: Shape, batch: Shape) -> bool:
    """For a buffer of a call whose batch has at least two entries."""
    if name.split("_")[0] in _SHARED or name.endswith("_premultiply"):
        return False
    is_for_all_rows = name.endswith(("_scale", "_offset")) and len(shape) <= len(batch)
    return shape[: len(batch)] == batch and not is_for_all_rows


def call_on_shards(
    target: str,
    names: Sequence[str],
    arrays: Sequence[jax.Array],
    results: Sequence[Any],
    batch: Shape,
    attributes: dict[str, Any],
) -> list[jax.Array]:
    """`names` are those of the arrays and then of the abstract results."""
    buffers = zip(names, [*arrays, *results], strict=True)
    shapes = [(x.shape, has_batch(name, x.shape, batch)) for name, x in buffers]
    units = max(max(len(shape) for shape, own in shapes if not own) + 1 - len(batch), 0)
    # XLA finds an array's sharding only if it goes on beyond the batch.
    padded = [
        (1,) * units + shape + (1,) * (shape == batch) if own else shape for shape, own in shapes
    ]
    written = _call_p.bind(
        *map(jax.lax.reshape, arrays, padded),
        target=target,
        rank=units + len(batch),
        results=tuple(map(jax.core.ShapedArray, padded[len(arrays) :], (x.dtype for x in results))),
        attributes=tuple(attributes.items()),
    )
    return [x.reshape(result.shape) for x, result in zip(written, results, strict=True)]


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], rank: int) -> Any:
    """Shardy's: the first `rank` dimensions share their factors, and each other has its own."""
    sizes = list(next(aval.shape[:rank] for aval in operands if aval.ndim >= rank))

    def mapping(aval: Any) -> Any:
        shared, first = rank if aval.ndim >= rank else 0, len(sizes)
        sizes.extend(aval.shape[shared:])
        factors = [*range(shared), *range(first, len(sizes))]
        dimensions = [sdy.DimMappingAttr.get(factor_indices=[factor]) for factor in factors]
        return sdy.TensorMappingAttr.get(dim_mappings=dimensions)

    of_operands, of_results = list(map(mapping, operands)), list(map(mapping, results))
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes, operand_mappings=of_operands, result_mappings=of_results, is_custom=True
    )


def _lower(
    context: Any, *operands: Any, target: str, rank: int, results: Any, attributes: Any
) -> Any:
    extra = {
        "mhlo.frontend_attributes": ir.DictAttr.get(
            {"num_batch_dims": ir.StringAttr.get(str(rank))}
        ),
        "sdy.sharding_rule": _sharding_rule(context.avals_in, results, rank),
    }
    rule = jax.ffi.ffi_lowering(target, extra_attributes=extra)
    return rule(context, *operands, **dict(attributes))


_call_p = Primitive("jaxkern_call_on_shards")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, results, **__: list(results))
mlir.register_lowering(_call_p, _lower)
