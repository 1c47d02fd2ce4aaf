"""The residual add, with LayerNorm or RMSNorm."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import checks, codec, interop
from jaxkern.checks import Shape
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.formats import Format
from jaxkern.op import Arrays, Differentiated, Op, Outputs
from jaxkern.ops import rows
from jaxkern.ops.norm_backward import NormBackward
from jaxkern.ops.quantize import finish_format
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand, QArray, assemble, group_length, has_one_scale, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype, result_format

_WARP_GROUPS = (8, 16, 32, 64, 128, 256)  # Rounding::group_lanes in ffi/common/row/writer.cuh
_WIDE = 8192  # A longer row may not fit a block.
_FEW_VALUES = 2**20  # Below this, the kernel's start is most of its time.


@node
class SkipLayerNorm(Op):
    x: Operand
    skip: Operand | None
    gamma: jax.Array
    beta: jax.Array | None
    bias: jax.Array | None
    lengths: jax.Array | None
    formats: dict[str, ResultFormat]  # "out", and "residual" if it is wanted.
    epsilon: float = static()
    rms: bool = static()
    post_norm: bool = static()
    interleaved: bool = static()

    name = "skip_layer_norm"
    batched = ("x", "skip", "lengths")

    def results(self) -> dict[str, Result]:
        return {name: Result(self.x.shape, fmt) for name, fmt in self.formats.items()}

    def _real_values(self, x: Operand) -> jax.Array:
        values = interop.deinterleave(codec.decode(x)) if self.interleaved else codec.decode(x)
        return cast(jax.Array, rows.without_padding(values, self.lengths))

    def reference(self) -> dict[str, jax.Array]:
        total = self._real_values(self.x)
        if self.skip is not None:
            total += self._real_values(self.skip)
        if self.bias is not None:
            total += codec.decode(self.bias)

        centred = total
        if not self.rms:
            # Measuring from the first value keeps the mean exact when it dwarfs the deviation.
            centred -= jax.lax.stop_gradient(total[..., :1])
            centred -= centred.mean(axis=-1, keepdims=True)
        square = jnp.square(centred).mean(axis=-1, keepdims=True) + self.epsilon
        # With epsilon=0, a constant row such as padding still gives beta.
        out = centred * jax.lax.rsqrt(jnp.where(square == 0, 1, square)) * codec.decode(self.gamma)
        if self.beta is not None:
            out += codec.decode(self.beta)
        values = {"out": out, "residual": out if self.post_norm else total}
        return jax.tree.map(interop.interleave, values) if self.interleaved else values

    def obstacle(self, card: Card) -> str | None:
        found = rows.size_obstacle(x=self.x, skip=self.skip, **self.results())
        if not found and self.interleaved:
            found = rows.size_obstacle(x=Result(_row_shape(self.x.shape), self.formats["out"]))
        return found

    def drawback(self, card: Card) -> str | None:
        """The kernel pays where it can skip rows, and mostly where XLA needs a further pass."""
        if self.lengths is not None or self.interleaved:
            return None
        width, is_small = self.x.shape[-1], math.prod(self.x.shape) < _FEW_VALUES
        if width > _WIDE and is_small:
            return f"a few rows of {width} take several launches, so XLA is faster"
        if any(fmt.measured for fmt in self.formats.values()):
            return None
        if width % 8 and (is_small or width > _WIDE or self.skip is None):
            return f"rows of {width} are no multiple of 8, so XLA is faster"
        return None

    def launch(self, card: Card) -> Outputs:
        shape = _row_shape(self.x.shape) if self.interleaved else self.x.shape

        def viewed_as_rows(q: Any) -> Any:
            """The kernel is given the shape of the rows, and finds their slabs by itself."""
            if q is None or not self.interleaved:
                return q
            return assemble(q.qvalue.reshape(shape), q.scale[..., 0])

        written = {
            name: fmt if _is_written(name, fmt, shape[-1]) else ResultFormat(checks.F32)
            for name, fmt in self.formats.items()
        }
        outputs = custom_call(
            "skip_layer_norm",
            {name: viewed_as_rows(getattr(self, name)) for name in ("x", "skip")}
            | {name: getattr(self, name) for name in ("gamma", "beta", "bias", "lengths")},
            {name: Result(shape, fmt) for name, fmt in written.items()}
            | rows.scratch(shape, shape[-1]),
            shape[:-2] if self.interleaved else rows.batch(shape, self.lengths),
            epsilon=self.epsilon,
            rms=self.rms,
            post_norm=self.post_norm,
            interleaved=self.interleaved,
        )
        if self.interleaved:
            return {name: cast(QArray, outputs[name]).reshape(self.x.shape) for name in written}
        return {
            name: finish_format(outputs[name], fmt, self.lengths, card)
            for name, fmt in self.formats.items()
        }

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated:
        return self.bind(implementation), NormBackward.tangents_of(self, moving, implementation)


def _row_shape(interleaved: Shape) -> Shape:
    *batch, slabs, tokens, slab = interleaved
    return (*batch, tokens, slabs * slab)


def _is_written(name: str, result: ResultFormat, width: int) -> bool:
    """Whether the norm's kernel writes this format itself. Otherwise the quantizer follows it."""
    fmt = result.quantized
    if fmt is None:
        return True
    if (fmt.dtype == checks.INT4 and width % 2) or (name != "out" and fmt.premultiply is not None):
        return False
    if result.measured and group_length(width, fmt.group_size) < width:
        return width % 8 == 0 and fmt.group_size in _WARP_GROUPS
    return True


@node
class LayerNorm(SkipLayerNorm):
    name = "layer_norm"


def _interleaved_rows(x: Operand, skip: Operand | None, formats: dict[str, Any]) -> Shape:
    """Checks the arguments of TensorRT's op, and returns `[..., tokens, width]`."""
    if x.ndim < 3 or x.shape[-1] != interop.SLAB or x.shape[-3] == 0:
        raise ValueError(f"x must be [width / 32, tokens, 32] with interleaved=True, got {x.shape}")
    for name, q in (("x", x), ("skip", skip)):
        if q is not None and not (
            isinstance(q, QArray) and q.dtype == checks.INT8 and has_one_scale(q)
        ):
            got = q if isinstance(q, QArray) else q.dtype
            raise TypeError(
                f"{name} must be an int8 QArray with one scale and no offset with "
                f"interleaved=True, got {got}"
            )
    for name, fmt in formats.items():
        if not (
            isinstance(fmt, Format)
            and fmt.dtype == checks.INT8
            and fmt.scale is not None
            and np.size(fmt.scale) == 1
            and fmt.group_size is None
            and fmt.premultiply is None
        ):
            raise TypeError(
                f"{name}_format must be Format(jnp.int8, scale=a number) with interleaved=True, "
                f"got {fmt}"
            )
    return _row_shape(x.shape)


def checked_norm(
    cls: type[SkipLayerNorm],
    x: Any,
    skip: Any,
    gamma: Any,
    beta: Any,
    formats: dict[str, Any],
    *,
    epsilon: float,
    rms: bool,
    lengths: Any,
    bias: Any = None,
    post_norm: bool = False,
    interleaved: bool = False,
) -> SkipLayerNorm:
    """`x` has been checked, and may be abstract."""
    if skip is not None:
        skip = operand("skip", skip)
        checks.shape("skip", skip.shape, x.shape, "that of the values it is added to")
    interleaved = checks.flag("interleaved", interleaved)
    shape = _interleaved_rows(x, skip, formats) if interleaved else x.shape
    if interleaved:  # The scale of another interleaved array has its rank, and not that of rows.
        formats = {
            name: Format(fmt.dtype, scale=np.reshape(fmt.scale, ()))
            for name, fmt in formats.items()
        }
    gamma = checks.vector("gamma", checks.floats("gamma", gamma), shape[-1])
    default = first_float_dtype(x, skip, gamma)
    results = {
        name: result_format(f"{name}_format", fmt, shape, default) for name, fmt in formats.items()
    }
    post_norm = checks.flag("post_norm", post_norm)
    out = results["out"]
    if post_norm and not out.quantized and out.dtype == results["residual"].dtype:
        del results["residual"]  # It would be a second copy of `out`.
    return cls(
        x,
        skip,
        gamma,
        checks.vector("beta", beta, shape[-1]),
        checks.vector("bias", bias, shape[-1]),
        rows.row_lengths(lengths, shape),
        results,
        checks.number("epsilon", epsilon, least=0),
        checks.flag("rms", rms),
        post_norm,
        interleaved,
    )


def out_and_residual(outputs: Outputs) -> tuple[Operand, Operand]:
    return outputs["out"], outputs.get("residual", outputs["out"])


@jitted_when_eager
def skip_layer_norm(
    x: ArrayLike | QArray,
    skip: ArrayLike | QArray | None,
    gamma: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    rms: bool = False,
    post_norm: bool = False,
    out_format: Any = None,
    residual_format: Any = None,
    interleaved: bool = False,
    lengths: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[Any, Any]:
    """Normalizes `total = x + skip + bias` along its last axis.

    Args:
        x, skip: `[..., width]`, each a float array or a QArray. `skip` may be None.
        gamma, beta, bias: `[width]`.
        rms: RMSNorm instead of LayerNorm.
        post_norm: Whether the residual is the norm's result (BERT) instead of `total` (GPT).
        out_format, residual_format: A `Format`, a dtype, or None for the dtype of the first
            float argument.
        interleaved: TensorRT's op: `x`, `skip` and both results are int8 QArrays of shape
            `[..., width / 32, tokens, 32]`, each with one static scale. `interop.interleave`
            gives that layout.
        lengths, implementation: As for `quantize`.

    Returns:
        `(out, residual)`, both rounded from float32 values.

    >>> x = jnp.ones((4, 64), jnp.bfloat16)
    >>> out, residual = jk.skip_layer_norm(x, x, jnp.ones(64), out_format=jnp.int8)
    >>> out
    QArray(int8[4, 64], scale=[4, 1])
    """
    formats = {"out": out_format, "residual": residual_format}
    op = checked_norm(
        SkipLayerNorm,
        operand("x", x),
        skip,
        gamma,
        beta,
        formats,
        epsilon=epsilon,
        rms=rms,
        lengths=lengths,
        bias=bias,
        post_norm=post_norm,
        interleaved=interleaved,
    )
    return out_and_residual(op.bind(implementation))


@jitted_when_eager
def layer_norm(
    x: ArrayLike | QArray,
    gamma: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    rms: bool = False,
    out_format: Any = None,
    lengths: ArrayLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`skip_layer_norm` of `[..., width]`, with nothing to add and no residual.

    >>> jk.layer_norm(jnp.array([1.0, 3.0]), jnp.ones(2)).round(3)
    Array([-1.,  1.], dtype=float32)
    """
    formats = {"out": out_format}
    op = checked_norm(
        LayerNorm,
        operand("x", x),
        None,
        gamma,
        beta,
        formats,
        epsilon=epsilon,
        rms=rms,
        lengths=lengths,
    )
    return op.bind(implementation)["out"]
