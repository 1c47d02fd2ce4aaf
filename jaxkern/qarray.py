"""Quantized arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import checks
from jaxkern.checks import Shape
from jaxkern.pytree import node, static, unchecked


def group_length(width: int, group_size: int | None) -> int:
    """How many values a whole group has in rows of this width."""
    return min(group_size or width, width)


def group_shape(shape: Shape, group_size: int | None) -> Shape:
    """`[..., groups]` for values of this shape."""
    return (*shape[:-1], 1 if group_size is None else -(-shape[-1] // group_size))


@node
class QArray:
    """Codes that stand for `qvalue * scale + offset`.

    Attributes:
        qvalue: int8, int4 or float8_e4m3fn codes, in the array's logical shape.
        scale: float32 steps at the rank of `qvalue`, which broadcast to `[..., groups]`.
        offset: Like `scale`, or None.
        group_size: How many neighbours along the last axis share a scale. None is all of them.

    >>> jk.QArray(jnp.ones((4, 64), jnp.int8), scale=0.5)
    QArray(int8[4, 64], scale=[1, 1])
    """

    qvalue: jax.Array
    scale: jax.Array
    offset: jax.Array | None = None
    group_size: int | None = static(default=None)

    def __post_init__(self) -> None:
        qvalue = checks.array("qvalue", self.qvalue)
        checks.dtype("qvalue", qvalue.dtype, checks.CODES)
        checks.rank("qvalue", qvalue.shape, 1, "[..., width]")
        size = None if self.group_size is None else checks.whole("group_size", self.group_size)
        groups = group_shape(qvalue.shape, size)

        def per_group(name: str, value: Any) -> jax.Array:
            value = checks.array(name, value)
            shape = checks.broadcasts(name, value.shape, groups, "[..., groups]")
            if (value.shape, value.dtype, value.weak_type) == (shape, checks.F32, False):
                return value  # Every op checks its operands again, so this is kept quick.
            return value.astype(jnp.float32).reshape(shape)

        self.__dict__.update(
            qvalue=qvalue,
            scale=per_group("scale", self.scale),
            offset=None if self.offset is None else per_group("offset", self.offset),
            group_size=size,
        )

    @property
    def shape(self) -> Shape:
        return self.qvalue.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the codes."""
        return self.qvalue.dtype

    @property
    def nbytes(self) -> int:
        """The size on a device, with scales and offsets. An int4 code takes half a byte."""
        bits = 4 if self.dtype == checks.INT4 else 8
        terms = self.scale.size + (0 if self.offset is None else self.offset.size)
        return -(-self.qvalue.size * bits // 8) + 4 * terms

    def broadcast(self) -> "QArray":
        """The same values with a scale for every group, so that `vmap` or `scan` can split it."""
        groups = group_shape(self.shape, self.group_size)
        offset = None if self.offset is None else jnp.broadcast_to(self.offset, groups)
        return QArray(self.qvalue, jnp.broadcast_to(self.scale, groups), offset, self.group_size)

    def reshape(self, *shape: Any) -> "QArray":
        """The same values in another shape. Groups that the new rows would cut are made smaller."""
        qvalue = self.qvalue.reshape(*shape)
        checks.rank("shape", qvalue.shape, 1, "[..., width]")
        old, new = self.shape[-1], qvalue.shape[-1]
        old_size = group_length(old, self.group_size)
        size = old_size if old == new else math.gcd(old_size, old, new)
        group_size = None if size == new else size

        def regroup(term: jax.Array) -> jax.Array:
            if term.size == 1:
                return term.reshape(())
            term = jnp.broadcast_to(term, group_shape(self.shape, self.group_size))
            if old != new:
                term = jnp.repeat(term, old_size // size, axis=-1)[..., : old // size]
            return term.reshape(group_shape(qvalue.shape, group_size))

        scale, offset = jax.tree.map(regroup, (self.scale, self.offset))
        if scale.ndim == 0 and (offset is None or offset.ndim == 0):
            group_size = None
        return QArray(qvalue, scale, offset, group_size)

    def __repr__(self) -> str:
        if not hasattr(self.qvalue, "dtype") or not hasattr(self.scale, "shape"):
            return f"QArray({self.qvalue!r}, {self.scale!r}, {self.offset!r}, {self.group_size})"
        parts = [f"{self.dtype}{list(self.shape)}", f"scale={list(self.scale.shape)}"]
        if self.offset is not None:
            parts.append("asymmetric")
        if self.group_size is not None:
            parts.append(f"group_size={self.group_size}")
        return f"QArray({', '.join(parts)})"


Operand = jax.Array | QArray


def operand(name: str, value: Any, least_rank: int = 1, layout: str = "[..., width]") -> Operand:
    """Checks an argument that is a float array or a QArray."""
    if isinstance(value, QArray):
        # Mapping over a tree can leave one whose leaves do not fit together.
        value = QArray(value.qvalue, value.scale, value.offset, value.group_size)
    else:
        value = checks.floats(name, value)
    checks.rank(name, value.shape, least_rank, layout)
    return value


def has_one_scale(q: QArray) -> bool:
    """Whether its codes can be rearranged freely."""
    return q.scale.size == 1 and q.offset is None


def assemble(qvalue: Any, scale: Any, offset: Any = None, group_size: int | None = None) -> QArray:
    """A QArray of parts that are known to fit, and which may be abstract."""
    return unchecked(QArray, qvalue=qvalue, scale=scale, offset=offset, group_size=group_size)
