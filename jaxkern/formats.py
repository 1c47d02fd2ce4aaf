"""Descriptions of how to quantize."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxkern import checks
from jaxkern.pytree import node, static


@node
class Format:
    """How floats become a `QArray`.

    Attributes:
        dtype: `jnp.int8`, `jnp.int4` or `jnp.float8_e4m3fn`.
        group_size: How many neighbours along the last axis share a scale. None is all of them:
            a scale for each token, or for each output channel of a weight.
        symmetric: False also measures an offset, so that the codes span minimum to maximum.
        full_range: DeepSpeed's grid, which uses every code and clamps the largest value by a step.
        scale: A static step that values are divided by, instead of a measured one. It may be
            traced, and broadcasts to `[..., groups]`.
        premultiply: A vector along the last axis. The codes then stand for `x * premultiply`.

    >>> jk.quantize(jnp.ones((4, 64)), jk.Format(jnp.int4, group_size=32, symmetric=False))
    QArray(int4[4, 64], scale=[4, 2], asymmetric, group_size=32)
    """

    dtype: Any = static()
    group_size: int | None = static(default=None, kw_only=True)
    symmetric: bool = static(default=True, kw_only=True)
    full_range: bool = static(default=False, kw_only=True)
    scale: Any = dataclasses.field(default=None, kw_only=True)
    premultiply: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.__dict__["dtype"] = checks.dtype("dtype", self.dtype, checks.CODES)
        if self.group_size is not None:
            self.__dict__["group_size"] = checks.whole("group_size", self.group_size)
        for name in ("symmetric", "full_range"):
            self.__dict__[name] = checks.flag(name, getattr(self, name))
        if (self.dtype == checks.FP8 or self.scale is not None) and (
            self.full_range or not self.symmetric
        ):
            raise ValueError(
                "float8 and a static scale need symmetric=True and full_range=False, got "
                f"symmetric={self.symmetric} and full_range={self.full_range}"
            )
        if self.scale is not None and not isinstance(self.scale, jax.core.Tracer):
            scale = np.asarray(self.scale)
            limits = np.finfo(np.float32)
            if scale.dtype.kind in "OSUbc":
                raise TypeError(f"scale must be a number or an array, got {self.scale!r}")
            scale = scale.astype(np.float64)
            if not np.all((scale >= limits.tiny) & (scale <= limits.max)):
                raise ValueError(f"scale must be positive and finite in float32, got {self.scale}")


def as_format(name: str, value: Any) -> Format:
    """A bare dtype stands for `Format(dtype)`."""
    return value if isinstance(value, Format) else Format(checks.dtype(name, value, checks.CODES))
