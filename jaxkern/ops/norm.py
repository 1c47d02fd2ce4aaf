"""The residual add, with LayerNorm or RMSNorm."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks, codec
from jaxkern.dispatch import Card
from jaxkern.extension import custom_call
from jaxkern.ops import rows
from jaxkern.primitive import Op, Outputs
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand, QArray, operand
from jaxkern.results import Result, ResultFormat, first_float_dtype, result_format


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

    name = "skip_layer_norm"
    batched = ("x", "skip", "lengths")

    def results(self) -> dict[str, Result]:
        return {name: Result(self.x.shape, fmt) for name, fmt in self.formats.items()}

    def reference(self) -> dict[str, jax.Array]:
        total = codec.decode(rows.without_padding(self.x, self.lengths))
        if self.skip is not None:
            total += codec.decode(rows.without_padding(self.skip, self.lengths))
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
        return {"out": out, "residual": out if self.post_norm else total}

    def obstacle(self, card: Card) -> str | None:
        return rows.format_obstacle(x=self.x, skip=self.skip, **self.results())

    def launch(self, card: Card) -> Outputs:
        names = ("x", "skip", "gamma", "beta", "bias", "lengths")
        return custom_call(
            "skip_layer_norm",
            {name: getattr(self, name) for name in names},
            self.results(),
            epsilon=self.epsilon,
            rms=self.rms,
            post_norm=self.post_norm,
        )


@node
class LayerNorm(SkipLayerNorm):
    name = "layer_norm"


def _checked(
    cls: type[SkipLayerNorm],
    x: Any,
    skip: Any,
    gamma: Any,
    beta: Any,
    bias: Any,
    lengths: Any,
    formats: dict[str, Any],
    epsilon: float,
    rms: bool,
    post_norm: bool,
) -> SkipLayerNorm:
    x = operand("x", x)
    if skip is not None:
        skip = operand("skip", skip)
        checks.shape("skip", skip.shape, x.shape, "that of the values it is added to")
    gamma = checks.vector("gamma", checks.floats("gamma", gamma), x.shape[-1])
    default = first_float_dtype(x, skip, gamma)
    results = {
        name: result_format(f"{name}_format", fmt, x.shape, default)
        for name, fmt in formats.items()
    }
    post_norm = checks.flag("post_norm", post_norm)
    out = results["out"]
    if post_norm and not out.quantized and out.dtype == results["residual"].dtype:
        del results["residual"]  # It would be a second copy of `out`.
    return cls(
        x,
        skip,
        gamma,
        checks.vector("beta", beta, x.shape[-1]),
        checks.vector("bias", bias, x.shape[-1]),
        rows.row_lengths(lengths, x.shape),
        results,
        checks.number("epsilon", epsilon, least=0),
        checks.flag("rms", rms),
        post_norm,
    )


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
        lengths, implementation: As for `quantize`.

    Returns:
        `(out, residual)`, both rounded from float32 values.
    """
    formats = {"out": out_format, "residual": residual_format}
    op = _checked(
        SkipLayerNorm, x, skip, gamma, beta, bias, lengths, formats, epsilon, rms, post_norm
    )
    outputs = op.bind(implementation)
    return outputs["out"], outputs.get("residual", outputs["out"])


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
    """`skip_layer_norm` with nothing to add and no residual."""
    formats = {"out": out_format}
    op = _checked(LayerNorm, x, None, gamma, beta, None, lengths, formats, epsilon, rms, False)
    return op.bind(implementation)["out"]
