"""Looking inside a model: what each matmul is given, and where error arises."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import checks, codec, table
from jaxkern.block import SITES, Dense
from jaxkern.fake import for_one_call
from jaxkern.forward import Forward
from jaxkern.models.model import Batch, Model, checked_batch, last_state, require_model
from jaxkern.ops.linear import implementation_for, linear
from jaxkern.ops.quantize import quantize
from jaxkern.qarray import Operand, QArray


@functools.partial(jax.jit, static_argnames="implementation")
def _watched(
    model: Model, batch: Batch, implementation: str | None
) -> tuple[jax.Array, list[dict[str, Operand]]]:
    layout = batch.layout(implementation)
    forward = Forward(layout, implementation)
    hidden = last_state(model, batch, layout, forward)

    def in_batch(x: Operand) -> Operand:
        return jax.tree.map(layout.leave, x.broadcast() if isinstance(x, QArray) else x)

    inputs = [{site: in_batch(x) for site, x in seen.items()} for seen in forward.inputs]
    return layout.leave(hidden), inputs


def activations(
    model: Model,
    ids: ArrayLike,
    padding_mask: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    *,
    implementation: str | None = None,
) -> dict[tuple[int, str], Operand]:
    """Each matmul's input by `(layer, site)`, as `[batch, length, width]` with zeros at padding.

    Where a site has an `input_format`, that is a QArray, which includes any smoothing.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> ids, mask, _ = model.tokenize(["a cat", "the cat sat"])
    >>> jk.models.activations(model, ids, mask)[0, "mlp_out"].shape[:2]
    (2, 5)
    """
    require_model("model", model)
    batch = checked_batch(model, ids, padding_mask, token_types)
    _, inputs = _watched(model, batch, implementation)
    return {(layer, site): seen[site] for layer, seen in enumerate(inputs) for site in SITES}


class SiteError(NamedTuple):
    """Errors are norms of differences over the real tokens, relative to the first model's norm.

    Attributes:
        error: That of the matmul's input, with all that the earlier layers have added.
        own_error: That of its product, if it is given the first model's input. This is what
            leaving the site in floats would spare.

    >>> jk.models.SiteError(layer=0, site="qkv", error=0.01, own_error=0.02).site
    'qkv'
    """

    layer: int
    site: str
    error: float
    own_error: float


class Report(table.Tabular, list[SiteError]):
    """The sites in order. `error` is that of the last hidden state.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> ids, mask, _ = model.tokenize(["a cat", "the cat sat"])
    >>> report = jk.models.compare(model, jk.models.quantize(model), ids, mask)
    >>> worst = max(report, key=lambda site: site.own_error)
    """

    error: float
    header = ("layer", "site", "error of the input", "own error")

    def rows(self) -> table.Rows:
        sites = [(s.layer, s.site, f"{s.error:.2%}", f"{s.own_error:.2%}") for s in self]
        return [*sites, ("", "last hidden state", f"{self.error:.2%}", "")]


def _values(x: Operand, dense: Dense) -> jax.Array:
    """A site's input, without its smoothing."""
    factor = dense.input_format.premultiply if dense.input_format else None
    values = codec.decode(x)
    return values if factor is None else values / jnp.broadcast_to(factor, values.shape)


@functools.partial(jax.jit, static_argnames="implementation")
def _site_errors(
    x: Operand, dense: Dense, other_x: Operand, other: Dense, implementation: str | None
) -> jax.Array:
    values = _values(x, dense)
    options: Any = {"implementation": implementation_for(values.dtype, implementation)}

    def product(site: Dense) -> jax.Array:
        given = quantize(values, site.input_format, **options) if site.input_format else values
        return cast(jax.Array, linear(given, site.weight, out_format=checks.F32, **options))

    pairs = ((_values(other_x, other), values), (product(other), product(dense)))
    return jnp.stack([codec.relative_error(*pair) for pair in pairs])


def compare(
    model: Model,
    quantized: Model,
    ids: ArrayLike,
    padding_mask: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    *,
    implementation: str | None = None,
) -> Report:
    """The error of `quantized` against `model` on a `[batch, length]` batch, by layer and site.

    >>> model = jk.models.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> ids, mask, _ = model.tokenize(["a cat", "the cat sat"])
    >>> jk.models.compare(model, jk.models.quantize(model, "int8"), ids, mask).error < 0.5
    True
    """
    require_model("model", model)
    require_model("quantized", quantized)
    blocks = [for_one_call(m.blocks, m.embedding_norm, implementation) for m in (model, quantized)]
    shapes = [[getattr(b, site).weight.shape for b in each for site in SITES] for each in blocks]
    if shapes[0] != shapes[1]:
        raise ValueError(f"quantized must have the blocks of {model}, got {quantized}")
    batch = checked_batch(model, ids, padding_mask, token_types)
    hidden, inputs = _watched(model, batch, implementation)
    other_hidden, other_inputs = _watched(quantized, batch, implementation)

    report = Report()
    for layer, (block, other) in enumerate(zip(*blocks, strict=True)):
        for site in SITES:
            ours = inputs[layer][site], getattr(block, site)
            theirs = other_inputs[layer][site], getattr(other, site)
            errors = _site_errors(*ours, *theirs, implementation)
            report.append(SiteError(layer, site, *errors.tolist()))
    report.error = float(codec.relative_error(other_hidden, hidden))
    return report
