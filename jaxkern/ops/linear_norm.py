"""The matmul that ends in the residual add and norm."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks
from jaxkern.dispatch import Card
from jaxkern.eager import jitted_when_eager
from jaxkern.extension import custom_call
from jaxkern.op import Arrays, Differentiated, Op, Outputs
from jaxkern.ops import rows, tiling
from jaxkern.ops.linear import Linear, checked_linear, grid_obstacle
from jaxkern.ops.norm import SkipLayerNorm, checked_norm, out_and_residual
from jaxkern.ops.norm_backward import NormBackward
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand, QArray, group_length, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype


@node
class LinearSkipLayerNorm(Op):
    x: Operand
    weight: Operand
    bias: jax.Array | None
    lengths: jax.Array | None
    skip: Operand | None
    gamma: jax.Array
    beta: jax.Array | None
    formats: dict[str, ResultFormat]
    fast_accumulation: bool = static()
    epsilon: float = static()
    rms: bool = static()
    post_norm: bool = static()

    name = "linear_skip_layer_norm"
    batched = ("x", "skip", "lengths")
    is_fused = True

    def linear(self) -> Linear:
        out = ResultFormat(checks.F32)
        return Linear(
            self.x, self.weight, self.bias, self.lengths, out, None, self.fast_accumulation
        )

    def norm(self, product: Any) -> SkipLayerNorm:
        return SkipLayerNorm(
            product,
            self.skip,
            self.gamma,
            self.beta,
            None,
            self.lengths,
            self.formats,
            self.epsilon,
            self.rms,
            self.post_norm,
            interleaved=False,
        )

    def _abstract_norm(self) -> SkipLayerNorm:
        return self.norm(self.linear().results()["out"].abstract())

    def results(self) -> dict[str, Result]:
        return self._abstract_norm().results()

    def split(self, implementation: str | None) -> Outputs:
        return self.norm(self.linear().bind(implementation)["out"]).bind(implementation)

    def differentiate(self, moving: Arrays, implementation: str | None) -> Differentiated | None:
        """In one 16-bit dtype it stays fused, and writes the sum for the norm's backward pass."""
        out = self.formats["out"]
        matrices = (self.x, self.skip, *self.formats.values())
        dtypes = {each.dtype for each in matrices if each is not None}
        if dtypes != {out.dtype} or out.dtype == checks.F32:
            return None
        kept = ResultFormat(checks.F32)  # Its mean may dwarf its deviation.
        both = dataclasses.replace(self, formats={"out": out, "residual": kept}, post_norm=False)
        outputs = both.bind(implementation)
        total = cast(jax.Array, outputs.pop("residual"))
        if not self.post_norm:
            outputs["residual"] = total.astype(out.dtype)
        zeros = jnp.zeros(total.shape[-1], jnp.float32)
        norm = dataclasses.replace(self.norm(total), skip=None, bias=zeros)
        ahead = self.linear().before_bias(moving, out.dtype, self.skip)
        return outputs, NormBackward.tangents_of(norm, ahead, implementation)

    def obstacle(self, card: Card) -> str | None:
        return self.linear().obstacle(card) or self._abstract_norm().obstacle(card)

    def drawback(self, card: Card) -> str | None:
        return self.linear().drawback(card)

    def _has_plain_matrices(self) -> bool:
        """Whether the matmul's kernel can read the skip and write the results."""
        width = self.weight.shape[0]
        for name, result in self.formats.items():
            if (fmt := result.quantized) and (
                not fmt.symmetric
                or fmt.full_range
                or group_length(width, fmt.group_size) < width
                or (name != "out" and fmt.premultiply is not None)
            ):
                return False
        skip = self.skip
        if isinstance(skip, QArray) and grid_obstacle(skip):
            return False
        dtypes = {each.dtype for each in (skip, *self.formats.values()) if each is not None}
        whole = not any(tiling.row_padding(width, dtype) for dtype in dtypes)
        return whole and width % 8 == 0 and checks.INT4 not in dtypes

    def launch(self, card: Card) -> Outputs:
        problem = self.linear().problem()
        tile = tiling.for_norm(problem, card) if self._has_plain_matrices() else None
        saving = tiling.pass_time(problem.rows * problem.columns)
        linear = self.linear().prepared(card, saving) if tile else self.linear()
        if tile is None or linear.is_weight_only:
            return self.norm(linear.launch(card)["out"]).launch(card)
        results = self.results()
        # With few rows, the blocks that multiply hand their sums to those that normalize.
        scratch = {"scratch": linear.results()["out"]} if tile.is_for_few_rows else {}
        outputs = custom_call(
            self.name,
            linear.operands() | {"skip": self.skip, "gamma": self.gamma, "beta": self.beta},
            results | scratch,
            rows.batch(self.x.shape, self.lengths),
            fast_accumulation=self.fast_accumulation,
            epsilon=self.epsilon,
            rms=self.rms,
            post_norm=self.post_norm,
            **tile._asdict(),
        )
        return {name: outputs[name] for name in results}


@jitted_when_eager
def linear_skip_layer_norm(
    x: ArrayLike | QArray,
    weight: ArrayLike | QArray,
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
    fast_accumulation: bool = False,
    lengths: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[Any, Any]:
    """`skip_layer_norm` of the unrounded `x @ weight.T + bias`, as `(out, residual)`.

    The arguments are those of `linear` and `skip_layer_norm`. An unset format follows `skip`.

    >>> x, weight, skip = jnp.ones((4, 128)), jnp.ones((64, 128)), jnp.ones((4, 64))
    >>> out, residual = jk.linear_skip_layer_norm(x, weight, skip, jnp.ones(64))
    >>> out.shape, float(residual[0, 0])
    ((4, 64), 129.0)
    """
    linear = checked_linear(
        x, weight, bias, out_format=checks.F32, fast_accumulation=fast_accumulation, lengths=lengths
    )
    skip = None if skip is None else operand("skip", skip)
    default = first_float_dtype(skip, linear.x, linear.weight, checks.floats("gamma", gamma))
    norm = checked_norm(
        SkipLayerNorm,
        jax.ShapeDtypeStruct(linear.results()["out"].shape, default),
        skip,
        gamma,
        beta,
        {"out": out_format, "residual": residual_format},
        epsilon=epsilon,
        rms=rms,
        post_norm=post_norm,
        lengths=None,
    )
    op = LinearSkipLayerNorm(
        linear.x,
        linear.weight,
        linear.bias,
        linear.lengths,
        norm.skip,
        norm.gamma,
        norm.beta,
        norm.formats,
        linear.fast_accumulation,
        norm.epsilon,
        norm.rms,
        norm.post_norm,
    )
    return out_and_residual(op.bind(implementation))
