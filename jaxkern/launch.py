"""One call of a handler, as a primitive that a chain can link with others."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern import partitioning

# XLA may pass a slice in place, at an address that no kernel can read. A handler moves such an
# operand into spare memory first. One above this size is not worth the room, so XLA copies it.
_SPARED_BYTES = 2**27


def byte_size(x: Any) -> int:
    """Of an array or an abstract one, on the device."""
    return -(-x.size * jax.dtypes.itemsize_bits(x.dtype) // 8)


def spare_for(operands: Iterable[Any]) -> jax.ShapeDtypeStruct:
    sizes = (size for size in map(byte_size, operands) if size <= _SPARED_BYTES)
    return jax.ShapeDtypeStruct((sum(-(-size // 16) * 16 for size in sizes),), jnp.uint8)


def aligned_or_spared(x: jax.Array) -> jax.Array:
    return x if byte_size(jax.typeof(x)) <= _SPARED_BYTES else jax.lax.optimization_barrier(x)


class Launch(NamedTuple):
    """`ffi/common/call.h` is the other side."""

    handler: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    shapes: tuple[jax.ShapeDtypeStruct, ...]  # Of the results.
    settings: tuple[tuple[str, Any], ...]
    aliases: tuple[tuple[int, int], ...]  # An operand, and the result that takes over its buffer.
    batch: tuple[int, ...]  # The leading dimensions, if XLA may split them over devices.

    def attributes(self) -> dict[str, Any]:
        return dict(
            self.settings,
            operands="".join(f"{name}," for name in self.operands),
            results="".join(f"{name}," for name in (*self.results, "spare")),
        )

    def bind(self, *arrays: jax.Array) -> list[jax.Array]:
        return launch_p.bind(*arrays, launch=self)


def _custom_call(*arrays: jax.Array, launch: Launch) -> Any:
    target, results = f"jaxkern_{launch.handler}", [*launch.shapes, spare_for(arrays)]
    operands = list(map(aligned_or_spared, arrays))
    if not launch.batch or not all(x.size for x in arrays):
        call = jax.ffi.ffi_call(target, results, input_output_aliases=dict(launch.aliases))
        return call(*operands, **launch.attributes())[:-1]
    names = (*launch.operands, *launch.results, "spare")
    return partitioning.call_on_shards(
        target, names, operands, results, launch.batch, launch.attributes()
    )[:-1]


def _shapes(*_: Any, launch: Launch) -> list[Any]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in launch.shapes]


# An op binds it while it is lowered, after all transformations.
launch_p = Primitive("jaxkern_launch")
launch_p.multiple_results = True
launch_p.def_impl(_custom_call)
launch_p.def_abstract_eval(_shapes)
mlir.register_lowering(launch_p, mlir.lower_fun(_custom_call))
