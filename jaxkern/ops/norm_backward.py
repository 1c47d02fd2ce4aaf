"""The backward pass of the residual add and norm."""

from typing import Any

from jaxkern import checks, codec
from jaxkern.backward import Backward
from jaxkern.dispatch import Card
from jaxkern.op import Outputs
from jaxkern.ops import row_gradient
from jaxkern.ops.quantize import as_floats
from jaxkern.pytree import node

# From ffi/norm/backward.cu: the columns that a warp holds, and the warps of a multiprocessor.
_WARP_COLUMNS, _WARPS = 768, 12


@node
class NormBackward(Backward):
    name = "norm_backward"

    def obstacle(self, card: Card) -> str | None:
        x = self.forward.x
        found = row_gradient.obstacle(x)
        if not found and x.shape[-1] > (most := _WARP_COLUMNS * _WARPS):
            found = f"x has {x.shape[-1]} columns, and the backward kernel takes up to {most}"
        return found

    def launch(self, card: Card) -> Outputs:
        norm = self.forward
        cotangent, of_total = self.cotangents["out"], self.cotangents.get("residual")
        if norm.post_norm and of_total is not None:
            cotangent, of_total = codec.decode(cotangent) + codec.decode(of_total), None
        matrices: dict[str, Any] = {"cotangent": cotangent, "total_cotangent": of_total}
        for name in ("x", "skip"):
            if (value := getattr(norm, name)) is not None:
                matrices[name] = as_floats(value, checks.F32, card)
        dtypes = {dtype for name, dtype in self.wanted if name in ("x", "skip")}
        warps = -(-norm.x.shape[-1] // _WARP_COLUMNS)
        gradient, (gamma, beta, bias) = row_gradient.launch(
            self.name,
            matrices,
            norm.lengths,
            checks.F32 if len(dtypes) > 1 else next(iter(dtypes), checks.BF16),
            sums=3,
            blocks=card.multiprocessors * (_WARPS // (4 if warps == 1 else warps)),
            vectors={"gamma": norm.gamma, "bias": norm.bias},
            epsilon=norm.epsilon,
            rms=norm.rms,
        )
        return self.rounded(
            {"x": gradient, "skip": gradient, "gamma": gamma, "beta": beta, "bias": bias}
        )
