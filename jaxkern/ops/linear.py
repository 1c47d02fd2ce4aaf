"""The matmul, with its bias and activation."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import checks, codec
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.op import Arrays, Differentiated, Op, Outputs
from jaxkern.ops import rows, tiling, weight_only
from jaxkern.ops.activation import ACTIVATIONS, Activate, ActivationBackward
from jaxkern.ops.linear_reference import EXACT_INT8_DEPTH, MatmulSum, exact_product
from jaxkern.ops.quantize import finish_format, tile_format
from jaxkern.primitive import unforced
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand, QArray, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype, result_format

_FEWEST_TO_EXPAND = 128  # With fewer rows, a 16-bit copy of the weight costs more than it saves.
_BEFORE_MEASURING = checks.BF16  # What the kernel writes when the quantizer has to follow it.


def grid_obstacle(q: QArray) -> str | None:
    """Why a matmul's kernel cannot read these codes."""
    if q.dtype == checks.INT4:
        return "is int4"
    if q.offset is not None:
        return "is asymmetric"
    return f"has groups of {q.group_size}" if q.scale.shape[-1] > 1 else None


@node
class Linear(Op):
    x: Operand
    weight: Operand
    bias: jax.Array | None
    lengths: jax.Array | None
    out: ResultFormat
    activation: str | None = static()
    fast_accumulation: bool = static()
    kept: ResultFormat | None = None  # That of a second result, from before the activation.

    name = "linear"
    batched = ("x", "lengths")

    def results(self) -> dict[str, Result]:
        shape = (*self.x.shape[:-1], self.weight.shape[0])
        formats = {"out": self.out, "product": self.kept}
        return {name: Result(shape, fmt) for name, fmt in formats.items() if fmt}

    def reference(self) -> Arrays:
        product = exact_product(rows.without_padding(self.x, self.lengths), self.weight)
        if self.bias is not None:
            product += codec.decode(self.bias)
        return self._activated(product)

    def _activated(self, product: jax.Array) -> Arrays:
        out = ACTIVATIONS[self.activation](product) if self.activation else product
        return {"out": out, "product": product}

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated:
        if self.activation is None:
            return self.bind(implementation), {"out": self._tangent(moving, self.out.dtype)}
        # The product could overflow float16.
        is_narrow = self.out.dtype == checks.BF16 and implementation != "xla"
        kept = self.kept or ResultFormat(checks.BF16 if is_narrow else checks.F32)
        outputs = dataclasses.replace(self, kept=kept).bind(implementation)
        product = cast(jax.Array, outputs["product"])
        zeros = jnp.zeros(product.shape[-1], jnp.float32)
        end = Activate(product, zeros, self.lengths, self.out, self.activation)
        ahead = self.before_bias(moving, self.out.dtype)
        tangents = ActivationBackward.tangents_of(end, ahead, implementation)
        if self.kept:
            return outputs, tangents | {"product": self._tangent(moving, kept.dtype)}
        return {"out": outputs["out"]}, tangents

    def _tangent(self, moving: Arrays, dtype: np.dtype, skip: Operand | None = None) -> jax.Array:
        """That of `x @ weight.T + bias + skip`."""
        terms = MatmulSum(self.x, self.weight, self.bias, skip, self.lengths, ResultFormat(dtype))
        return terms.tangents(moving)["out"]

    def before_bias(self, moving: Arrays, dtype: np.dtype, skip: Operand | None = None) -> Arrays:
        """The tangents for an op that follows, whose backward kernel sums the bias's gradient."""
        terms: Arrays = {name: moving[name] for name in ("x", "weight", "skip") if name in moving}
        tangents = {name: x for name, x in moving.items() if name not in terms}
        return tangents | ({"x": self._tangent(terms, dtype, skip)} if terms else {})

    @property
    def is_weight_only(self) -> bool:
        return self.x.dtype.itemsize == 2 and self.weight.dtype in checks.CODES

    def _operand_obstacle(self, card: Card) -> str | None:
        for name, value in (("x", self.x), ("weight", self.weight)):
            if isinstance(value, QArray) and (found := grid_obstacle(value)):
                needs = "takes only beside a 16-bit x" if name == "weight" else "does not take"
                return f"{name} {found}, which the matmul kernel {needs}"
        if self.x.dtype != self.weight.dtype or self.x.dtype == checks.F32:
            return (
                f"x is {self.x.dtype} and weight is {self.weight.dtype}, and the kernel needs the "
                "same 16-bit or 8-bit dtype for both, or a 16-bit x and a quantized weight"
            )
        if self.x.dtype == checks.FP8 and not card.has_float8:
            return f"a float8 matmul needs compute capability 8.9, and the card has {card}"
        return None

    def obstacle(self, card: Card) -> str | None:
        if found := rows.size_obstacle(x=self.x, weight=self.weight, **self.results()):
            return found
        if not self.is_weight_only and (found := self._operand_obstacle(card)):
            return found
        depth = self.weight.shape[1]
        if max(depth * self.x.dtype.itemsize, 4 * self.weight.shape[0]) > rows.MAX_EXTENT:
            return "a row of x or of the result may exceed 2**30 bytes, which no kernel takes"
        if self.x.dtype == checks.INT8 and depth > EXACT_INT8_DEPTH:
            return f"{depth} int8 products could overflow the kernel's int32 sums"
        return None

    def drawback(self, card: Card) -> str | None:
        if self.is_weight_only:
            found = weight_only.register_obstacle(cast(QArray, self.weight))
            if found and self.problem().rows < _FEWEST_TO_EXPAND:
                return f"weight {found}, so its kernel pays only from {_FEWEST_TO_EXPAND} rows on"
        elif self.x.dtype.itemsize == 2 and not card.is_hopper:
            return f"XLA's 16-bit matmul is tuned for {card}, and the kernel only for Hopper"
        return None

    def problem(self) -> tiling.Problem:
        return tiling.Problem(
            rows=math.prod(self.x.shape[:-1]),
            columns=self.weight.shape[0],
            depth_bytes=self.x.shape[-1] * self.x.dtype.itemsize,
            promotes=self.x.dtype == checks.FP8 and not self.fast_accumulation,
        )

    def operands(self) -> dict[str, Operand | None]:
        """Those of a custom call. Zeros, which add nothing to a sum, fill rows of an odd size."""
        extra = tiling.row_padding(self.x.shape[-1], self.x.dtype)
        return {
            "x": rows.pad_last(self.x, extra),
            "weight": rows.pad_last(self.weight, extra),
            "bias": self.bias,
            "lengths": self.lengths,
        }

    def prepared(self, card: Card, saving: float = 0) -> "Linear":
        """With a 16-bit copy of a quantized weight, unless a kernel is to read its codes.

        Args:
            saving: The µs that a fused op gains from the copy, since only that can be fused.
        """
        weight = cast(QArray, self.weight)
        if not self.is_weight_only or weight_only.tiling_for(weight, self.problem(), card, saving):
            return self
        return dataclasses.replace(self, weight=weight_only.expanded(weight, self.x.dtype, card))

    def _kernel(self, card: Card) -> tuple[str, dict[str, Operand | None], tiling.Tiling]:
        """The handler, its operands and its tiling, for a prepared op."""
        if not self.is_weight_only:
            return self.name, self.operands(), tiling.for_linear(self.problem(), card)
        weight, operands = cast(QArray, self.weight), self.operands()
        tile = cast(tiling.Tiling, weight_only.tiling_for(weight, self.problem(), card))
        if tile.hopper:
            operands["weight"], scale = weight_only.for_rounding(weight, self.x.dtype)
            if scale is not None:
                operands["column_scale"] = jnp.broadcast_to(scale, (weight.shape[0], 1))
        return "weight_only_linear", operands, tile

    def launch(self, card: Card) -> Outputs:
        *batch, columns = self.results()["out"].shape
        op = self.prepared(card)
        if op is not self and self.lengths is None and op.drawback(card):
            with jax.numpy_rank_promotion("allow"):  # The copy goes the way of a 16-bit weight.
                return self.encoded(op.reference())
        handler, operands, tile = op._kernel(card)
        if self.kept and not (handler == self.name and tile.hopper and self._is_all_bfloat16()):
            bare = dataclasses.replace(op, out=ResultFormat(checks.F32), activation=None, kept=None)
            return self.encoded(self._activated(cast(jax.Array, bare.launch(card)["out"])))
        fmt = tile_format(self.out, _BEFORE_MEASURING)
        extra = -columns % 8
        if handler == self.name and (tile.hopper or tile.is_for_few_rows):
            extra = 0 if tile.is_for_few_rows else tiling.row_padding(columns, fmt.dtype)
        written = custom_call(
            handler,
            operands,
            dict.fromkeys(self.results(), Result((*batch, columns + extra), fmt)),
            rows.batch(self.x.shape, self.lengths),
            activation=self.activation or "",
            fast_accumulation=self.fast_accumulation,
            **tile._asdict(),
        )
        outputs = {name: rows.pad_last(x, -extra) for name, x in written.items()}
        return outputs | {"out": finish_format(outputs["out"], self.out, self.lengths, card)}

    def _is_all_bfloat16(self) -> bool:
        results = (result.format.dtype for result in self.results().values())
        return {self.x.dtype, *results} == {checks.BF16}


def implementation_for(dtype: Any, implementation: str | None) -> str | None:
    """For a matmul within a larger call. In float32 it is XLA's, even if "cuda" was asked for."""
    return unforced(implementation) if dtype == checks.F32 else implementation


def checked_linear(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    out_format: Any,
    fast_accumulation: bool,
    lengths: Any,
    activation: str | None = None,
) -> Linear:
    x = operand("x", x, 1, "[..., in]")
    weight = operand("weight", weight, 2, "[out, in]")
    if weight.shape[1:] != x.shape[-1:] or weight.shape[0] == 0:
        raise ValueError(
            f"weight must be [out, {x.shape[-1]}] for an x of shape {x.shape}, got {weight.shape}"
        )
    bias = checks.vector("bias", bias, weight.shape[0])
    checks.one_of("activation", activation, (*ACTIVATIONS, None))
    shape = (*x.shape[:-1], weight.shape[0])
    return Linear(
        x,
        weight,
        bias,
        rows.row_lengths(lengths, x.shape),
        result_format("out_format", out_format, shape, first_float_dtype(x, weight, bias)),
        activation,
        checks.flag("fast_accumulation", fast_accumulation),
    )


@jitted_when_eager
def linear(
    x: ArrayLike | QArray,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out_format: Any = None,
    fast_accumulation: bool = False,
    lengths: ArrayLike | None = None,
    implementation: str | None = None,
) -> Any:
    """Returns `activation(x @ weight.T + bias)` of the dequantized operands.

    Args:
        x: `[..., in]`, a float array or a QArray. A float one is never quantized here.
        weight: `[out, in]`, likewise. Beside a 16-bit x with more than 16 rows, a kernel may round
            one with groups or offsets to that dtype.
        bias: `[out]`.
        activation: "gelu_erf", "gelu_tanh", "relu", "silu" or None.
        out_format: A `Format`, a dtype, or None for the dtype of the first float argument, else
            bfloat16.
        fast_accumulation: Leaves float8 sums in Hopper's accumulator, which drops low bits.
        lengths, implementation: As for `quantize`.

    >>> x, weight = (jk.quantize(jnp.ones((rows, 64)), jnp.int8) for rows in (4, 128))
    >>> jk.linear(x, weight, activation="gelu_erf").shape
    (4, 128)
    """
    op = checked_linear(
        x,
        weight,
        bias,
        activation=activation,
        out_format=out_format,
        fast_accumulation=fast_accumulation,
        lengths=lengths,
    )
    return op.bind(implementation)["out"]
