"""The activations of a matmul, and their backward pass."""

import functools
from collections.abc import Callable

import jax

from jaxkern import checks, codec
from jaxkern.backward import Backward
from jaxkern.dispatch import Card
from jaxkern.op import Arrays, Op, Outputs
from jaxkern.ops import row_gradient, rows
from jaxkern.pytree import node, static
from jaxkern.results import Result, ResultFormat

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
# From ffi/linear/activation_backward.cu: a block's columns, and the blocks of a multiprocessor.
_BLOCK_COLUMNS, _BLOCKS = 256, 4


@node
class Activate(Op):
    """The end of a matmul. It is only ever differentiated."""

    x: jax.Array
    bias: jax.Array  # Zeros, since `x` has it already. Its gradient comes with that of `x`.
    lengths: jax.Array | None
    out: ResultFormat
    activation: str = static()

    batched = ("x", "lengths")

    def results(self) -> dict[str, Result]:
        return {"out": Result(self.x.shape, self.out)}

    def reference(self) -> Arrays:
        x = codec.decode(rows.without_padding(self.x, self.lengths))
        return {"out": ACTIVATIONS[self.activation](x + self.bias)}


@node
class ActivationBackward(Backward):
    name = "activation_backward"

    def obstacle(self, card: Card) -> str | None:
        return row_gradient.obstacle(self.forward.x)

    def launch(self, card: Card) -> Outputs:
        forward = self.forward
        across = -(-forward.x.shape[-1] // _BLOCK_COLUMNS)
        gradient, (bias,) = row_gradient.launch(
            self.name,
            {"x": forward.x, "cotangent": self.cotangents["out"]},
            forward.lengths,
            dict(self.wanted).get("x", checks.BF16),
            sums=1,
            blocks=max(card.multiprocessors * _BLOCKS // across, 1),
            activation=forward.activation,
        )
        return self.rounded({"x": gradient, "bias": bias})
