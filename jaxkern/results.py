"""The format of an op's result: a float dtype, or a `Format`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks, codec
from jaxkern.checks import Shape
from jaxkern.formats import Format
from jaxkern.pytree import node, static, unchecked_replace
from jaxkern.qarray import Operand, QArray, assemble, group_shape


@node
class ResultFormat:
    """With `quantized`, `dtype` is usually that of its codes.

    A float dtype holds the values that the codes stand for, and int8 may hold int4 codes.
    """

    dtype: np.dtype = static()
    quantized: Format | None = None

    @property
    def has_codes(self) -> bool:
        return self.dtype in checks.CODES and self.quantized is not None

    @property
    def measured(self) -> bool:
        return self.quantized is not None and self.quantized.scale is None

    def encode(self, values: jax.Array) -> Operand:
        """Rounds float32 values, as a reference does last."""
        if self.quantized is None:
            return values.astype(self.dtype)
        q = codec.encode(values, self.quantized)
        return q if self.has_codes else codec.decode(q).astype(self.dtype)


INDICES = ResultFormat(jnp.dtype(jnp.int32))


class Result(NamedTuple):
    """What a shape rule says of one result."""

    shape: Shape
    format: ResultFormat

    def abstract(self) -> Any:
        """The array or QArray, with a `ShapeDtypeStruct` for each leaf."""
        values = jax.ShapeDtypeStruct(self.shape, self.format.dtype)
        fmt = self.format.quantized
        if fmt is None or not self.format.has_codes:
            return values
        groups = group_shape(self.shape, fmt.group_size)
        if fmt.scale is not None:
            groups = (1,) * (len(groups) - fmt.scale.ndim) + fmt.scale.shape
        scale = jax.ShapeDtypeStruct(groups, jnp.float32)
        return assemble(values, scale, None if fmt.symmetric else scale, fmt.group_size)


def first_float_dtype(*arguments: Operand | None) -> np.dtype:
    """What an unset format gives: the dtype of the first float argument, else bfloat16."""
    floats = (x for x in arguments if x is not None and not isinstance(x, QArray))
    return next((x.dtype for x in floats), checks.BF16)


def result_format(name: str, value: Any, shape: Shape, default: np.dtype) -> ResultFormat:
    """Checks a `Format`, a dtype or None against a result of this shape."""
    if not isinstance(value, Format):
        dtype = (
            default if value is None else checks.dtype(name, value, checks.FLOATS + checks.CODES)
        )
        return ResultFormat(dtype, Format(dtype) if dtype in checks.CODES else None)

    scale = value.scale
    if scale is not None:
        # A number on the host stays there, since moving it costs more than an eager call does.
        on_host = isinstance(scale, float | int | np.generic | np.ndarray)
        scale = np.asarray(scale) if on_host else checks.array(f"{name}.scale", scale)
        scale = scale.astype(np.float32)
        groups = group_shape(shape, value.group_size)
        checks.broadcasts(f"{name}.scale", scale.shape, groups, "[..., groups]")
    premultiply = checks.vector(f"{name}.premultiply", value.premultiply, shape[-1])
    return ResultFormat(value.dtype, unchecked_replace(value, scale=scale, premultiply=premultiply))
