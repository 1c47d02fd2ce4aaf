"""The parameters of a transformer block."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern import checks
from jaxkern.formats import Format
from jaxkern.ops.activation import ACTIVATIONS
from jaxkern.pytree import node, static
from jaxkern.qarray import Operand

if TYPE_CHECKING:
    from jaxkern.recipes import Recipe

SITES = ("qkv", "attention_out", "mlp_in", "mlp_out")


@node
class Dense:
    """One matmul.

    Attributes:
        weight: `[out, in]`.
        input_format: What its input is rounded to. None is the block's dtype.
        skip_format: Likewise for the residual stream, at the two sites whose product joins it.

    >>> jk.Dense(weight=jnp.ones((128, 64)), bias=jnp.zeros(128)).weight.shape
    (128, 64)
    """

    weight: Operand
    bias: jax.Array | None = None
    input_format: Format | None = None
    skip_format: Format | None = None


@node
class Norm:
    """The parameters of a norm, each `[width]`.

    >>> jk.Norm(gamma=jnp.ones(64)).beta is None
    True
    """

    gamma: jax.Array
    beta: jax.Array | None = None


@node
class Block:
    """Attention and an MLP, each with a norm and a skip connection, for `transformer_block`.

    Attributes:
        qkv, attention_out, mlp_in, mlp_out: The four matmuls, called sites.
        attention_norm, mlp_norm: Applied before their halves (GPT), or with `post_norm` after
            the skip connections (BERT).
        dtype: The dtype of the residual stream and of whatever is not quantized.

    >>> block = jk.Block.init(jax.random.key(0), hidden=64, num_heads=2, mlp=128)
    >>> block.qkv.weight.shape
    (192, 64)
    """

    qkv: Dense
    attention_out: Dense
    mlp_in: Dense
    mlp_out: Dense
    attention_norm: Norm
    mlp_norm: Norm
    num_heads: int = static()
    post_norm: bool = static(default=True)
    is_causal: bool = static(default=False)
    rms: bool = static(default=False)
    epsilon: float = static(default=1e-5)
    activation: str = static(default="gelu_erf")
    dtype: Any = static(default=jnp.bfloat16)
    fast_accumulation: bool = static(default=False)

    def __post_init__(self) -> None:
        checks.whole("num_heads", self.num_heads)
        for name in ("post_norm", "is_causal", "rms", "fast_accumulation"):
            checks.flag(name, getattr(self, name))
        checks.one_of("activation", self.activation, tuple(ACTIVATIONS))
        self.__dict__.update(
            epsilon=checks.number("epsilon", self.epsilon, least=0),
            dtype=checks.dtype("dtype", self.dtype, checks.FLOATS),
        )

    @classmethod
    def init(
        cls,
        key: jax.Array,
        hidden: int = 768,
        num_heads: int = 12,
        mlp: int = 3072,
        post_norm: bool = True,
        is_causal: bool = False,
        rms: bool = False,
        epsilon: float = 1e-5,
        activation: str = "gelu_erf",
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike = jnp.float32,
    ) -> "Block":
        """A block with normal weights of deviation 0.02, stored in `param_dtype`."""
        param_dtype = checks.dtype("param_dtype", param_dtype, checks.FLOATS)
        checks.whole("mlp", mlp)
        if checks.whole("hidden", hidden) % checks.whole("num_heads", num_heads):
            raise ValueError(f"num_heads must divide hidden={hidden}, got {num_heads}")

        def dense(key: jax.Array, shape: tuple[int, int]) -> Dense:
            weight = 0.02 * jax.random.normal(key, shape, jnp.float32)
            return Dense(weight.astype(param_dtype), jnp.zeros(shape[0], param_dtype))

        def norm() -> Norm:
            beta = None if rms else jnp.zeros(hidden, param_dtype)
            return Norm(jnp.ones(hidden, param_dtype), beta)

        shapes = ((3 * hidden, hidden), (hidden, hidden), (mlp, hidden), (hidden, mlp))
        qkv, attention_out, mlp_in, mlp_out = map(dense, jax.random.split(key, 4), shapes)
        return cls(
            qkv,
            attention_out,
            mlp_in,
            mlp_out,
            attention_norm=norm(),
            mlp_norm=norm(),
            num_heads=num_heads,
            post_norm=post_norm,
            is_causal=is_causal,
            rms=rms,
            epsilon=epsilon,
            activation=activation,
            dtype=dtype,
        )

    def quantize(
        self, recipe: "str | Recipe" = "fp8", *, calibration: Any = None, fake: bool = False
    ) -> "Block":
        """This block alone, quantized. For a stack use `quantize_blocks`, which knows more."""
        from jaxkern.quantizing import quantize_blocks  # It imports this module.

        return quantize_blocks([self], recipe, calibration=calibration, fake=fake)[0]
