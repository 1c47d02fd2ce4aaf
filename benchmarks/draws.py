"""Cases with random shapes, dtypes and options, for the sweep."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks import obvious
from benchmarks.attention import with_bias_or_mask
from benchmarks.harness import shape_name
from benchmarks.tokens import shuffled
from jaxkern.checks import BF16, F16, F32, FP8, INT4, INT8

_WIDTHS = (64, 128, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 8192)
_STEP = 1 / 16  # A static scale that clamps few normal values.


class Input(NamedTuple):
    """An argument that is yet to be made."""

    make: Callable[[jax.Array], Any]  # From a key.
    is_batched: bool = False  # Whether its first axis is the batch.


class Draw(NamedTuple):
    name: str
    op: Callable[..., Any]  # Takes the inputs and `implementation`.
    inputs: list[Input]
    baselines: list[Callable[..., Any]]  # The obvious one, and then any that suit a GPU.


def _named(fmt: Any) -> str:
    if not isinstance(fmt, jk.Format):
        return fmt.name
    name = ("static " if fmt.scale else "" if fmt.symmetric else "asymmetric ") + fmt.dtype.name
    return name.removesuffix("_e4m3fn") + (f"/{fmt.group_size}" if fmt.group_size else "")


def _normal(fmt: Any, *shape: int, is_batched: bool = False, deviation: float = 1.0) -> Input:
    def make(key: jax.Array) -> Any:
        x = deviation * jax.random.normal(key, shape)
        return jk.quantize(x, fmt) if isinstance(fmt, jk.Format) else x.astype(fmt)

    return Input(make, is_batched)


class Drawer(random.Random):
    """Each of `OPS` names a method that draws a case. Sizes are uniform in their logarithm."""

    def __init__(self, seed: str, usual_tokens: int) -> None:
        super().__init__(seed)
        self.most_tokens = 10 * usual_tokens
        self.floats = self.choices((BF16, F16, F32), (12, 5, 3))[0]

    def size(self, most: float, least: int = 1) -> int:
        return round(math.exp(self.uniform(math.log(least), math.log(max(most, least)))))

    def width(self) -> int:
        return self.choice(_WIDTHS) if self.random() < 0.75 else self.size(20_000, 8)

    def tokens(self, cost: float = 768) -> tuple[int, int]:
        """A batch and a length. A usual token costs 768, and dearer ones are fewer."""
        count = self.size(self.most_tokens * min(1, 768 / cost))
        length = self.size(min(count, 8192))
        return count // length, length

    def eight_bits(self) -> jk.Format:
        return jk.Format(self.choice((INT8, FP8)), scale=self.choice((None, _STEP)))

    def format(self) -> jk.Format:
        if self.random() < 0.5:
            return self.eight_bits()
        group_size = self.choice((None, 32, 64, 128, 128, self.size(1000, 2)))
        dtype, symmetric = self.choice((INT8, INT4)), self.random() < 0.5
        return jk.Format(dtype, group_size=group_size, symmetric=symmetric)

    def floats_or(self, fmt: jk.Format) -> Any:
        return self.choice((self.floats, fmt))

    def rows(self, fmt: Any) -> tuple[Input, tuple[int, ...], str]:
        width = self.width()
        shape = (*self.tokens(width), width)
        return _normal(fmt, *shape, is_batched=True), shape, f"{_named(fmt)} {shape_name(*shape)}"

    def quantize(self, op: str = "quantize") -> Draw:
        (x, _, name), fmt = self.rows(self.floats), self.format()
        ours, theirs = (partial(getattr(each, op), fmt=fmt) for each in (jk, obvious))
        return Draw(f"{name} to {_named(fmt)}", ours, [x], [theirs])

    def fake_quantize(self) -> Draw:
        return self.quantize("fake_quantize")

    def dequantize(self) -> Draw:
        q, _, name = self.rows(self.format())
        ours, theirs = (partial(each.dequantize, dtype=self.floats) for each in (jk, obvious))
        return Draw(f"{name} to {self.floats}", ours, [q], [theirs])

    def norm(self, width: int, out: Any) -> tuple[list[Input], dict[str, Any], str]:
        options = {"rms": self.random() < 0.3, "out_format": out}
        name = f" to {_named(out)}" + ", RMS" * options["rms"]
        return [_normal(self.floats, width)] * 2, options, name

    def layer_norm(self, op: str = "layer_norm") -> Draw:
        x, shape, name = self.rows(self.floats_or(self.floats_or(self.eight_bits())))
        vectors, options, note = self.norm(shape[-1], self.floats_or(self.format()))
        skip = [_normal(self.floats, *shape, is_batched=True)] * (op != "layer_norm")
        ours, theirs = (partial(getattr(each, op), **options) for each in (jk, obvious))
        return Draw(name + note, ours, [x, *skip, *vectors], [theirs])

    def skip_layer_norm(self) -> Draw:
        return self.layer_norm("skip_layer_norm")

    def embedding_lookup(self) -> Draw:
        fmt, width = self.floats_or(self.format()), self.width()
        shape, rows = self.tokens(width), self.size(self.most_tokens * 768 / width, 2)
        ids = Input(lambda key: jax.random.randint(key, shape, 0, rows), True)
        ours, theirs = (partial(m.embedding_lookup, dtype=self.floats) for m in (jk, obvious))
        name = (
            f"{shape_name(*shape)} ids in {_named(fmt)} {shape_name(rows, width)} to {self.floats}"
        )
        return Draw(name, ours, [_normal(fmt, rows, width), ids], [theirs])

    def product(self, depth: int, columns: int, *tokens: int) -> tuple[list[Input], list[Any], str]:
        """Its inputs, the ways to compute it, and its name."""
        x = self.floats_or(self.eight_bits())
        weight = jk.Format(x.dtype) if x != self.floats else self.floats_or(self.format())
        tokens = tokens or self.tokens(max(depth, columns, depth * columns / 3072))
        inputs = [
            _normal(x, *tokens, depth, is_batched=True),
            _normal(weight, columns, depth, deviation=depth**-0.5),
            _normal(self.floats, columns),
        ]
        ways = [obvious.product, obvious.product_of_codes][: 1 + (x != self.floats)]
        return (
            inputs,
            ways,
            f"{_named(x)} {shape_name(*tokens, depth)} by {_named(weight)} {columns}",
        )

    def linear(self) -> Draw:
        inputs, ways, name = self.product(self.width(), self.width())
        out = self.floats_or(self.floats_or(self.eight_bits()))
        activation = self.choice((None, None, None, "gelu_erf", "gelu_tanh", "relu", "silu"))

        def theirs(product: Any, *operands: Any) -> Any:
            return obvious.activated(product(*operands), activation, out)

        ours = partial(jk.linear, activation=activation, out_format=out)
        name += f" to {_named(out)}" + (f", {activation}" if activation else "")
        return Draw(name, ours, inputs, [partial(theirs, way) for way in ways])

    def linear_skip_layer_norm(self) -> Draw:
        depth, width = self.width(), self.width()
        tokens = self.tokens(max(depth, width, depth * width / 3072))
        inputs, ways, name = self.product(depth, width, *tokens)
        vectors, options, note = self.norm(width, self.floats_or(self.eight_bits()))

        def ours(x: Any, weight: Any, bias: Any, *rest: Any, **more: Any) -> Any:
            return jk.linear_skip_layer_norm(x, weight, *rest, bias=bias, **options, **more)

        def theirs(product: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
            return obvious.skip_layer_norm(product(x, weight, bias), *rest, **options)

        inputs += [_normal(self.floats, *tokens, width, is_batched=True), *vectors]
        return Draw(name + note, ours, inputs, [partial(theirs, way) for way in ways])

    def heads(self) -> tuple[int, int, int, int]:
        """`[batch, length, heads, head_dim]`, with scores that XLA can hold."""
        heads = self.choice((1, 2, 4, 6, 8, 12, 12, 16, 32))
        head_dim = self.choice((32, 64, 64, 64, 80, 96, 128, 128, 256, self.size(256, 8)))
        batch, length = self.tokens(3 * heads * head_dim)
        scores = self.most_tokens * 2048 // heads
        length = min(length, math.isqrt(scores))
        return min(batch, scores // length**2), length, heads, head_dim

    def bias(self, *scores: int) -> tuple[list[Input], str]:
        """None, a bias or a mask. Every query sees its first key."""
        if self.random() < 0.6:
            return [], ""
        kept = self.choice(((0, 3), (0, 3), (1, 2, 3), (0, 2, 3), (2, 3)))
        shape = [size if axis in kept else 1 for axis, size in enumerate(scores)]
        if self.random() < 0.5:
            return [
                _normal(self.floats, *shape, is_batched=0 in kept)
            ], f", bias {shape_name(*shape)}"

        def mask(key: jax.Array) -> jax.Array:
            return jax.random.bernoulli(key, 0.7, shape).at[..., 0].set(True)

        return [Input(mask, 0 in kept)], f", mask {shape_name(*shape)}"

    def attentions(self) -> list[bool]:
        """The values of `fast` that there are. cuDNN takes no float32."""
        return [False, True][: 1 + (self.floats != F32)]

    def dot_product_attention(self) -> Draw:
        batch, keys, heads, head_dim = self.heads()
        queries = self.choice((keys, keys, keys, 1, self.size(keys)))
        key_heads = self.choice((heads, heads, heads, math.gcd(heads, 4), 1))
        is_causal = queries == keys and self.random() < 0.4
        shapes = [(batch, queries, heads, head_dim), *[(batch, keys, key_heads, head_dim)] * 2]
        bias, note = self.bias(batch, heads, queries, keys)
        return Draw(
            f"{self.floats} {shape_name(*shapes[0])} on {shape_name(keys, key_heads)}{note}"
            + ", causal" * is_causal,
            partial(with_bias_or_mask, is_causal=is_causal),
            [*(_normal(self.floats, *shape, is_batched=True) for shape in shapes), *bias],
            [partial(obvious.attention, fast, is_causal=is_causal) for fast in self.attentions()],
        )

    def multihead_attention(self) -> Draw:
        batch, length, heads, head_dim = self.heads()
        width, is_causal = heads * head_dim, self.random() < 0.4
        inputs, ways, name = self.product(width, 3 * width, batch, length)
        bias, note = self.bias(batch, heads, length, length)
        options = {"num_heads": heads, "is_causal": is_causal, "out_format": self.floats}

        def ours(x: Any, weight: Any, qkv_bias: Any, *bias: jax.Array, **more: Any) -> Any:
            named = {"mask" if each.dtype == bool else "bias_qk": each for each in bias}
            return jk.multihead_attention(x, weight, qkv_bias, **named, **options, **more)

        def theirs(product: Any, fast: bool, *operands: Any) -> jax.Array:
            qkv = product(*operands[:3]).reshape(-1, length, 3, heads, head_dim)
            out = obvious.attention(
                fast, *jnp.unstack(qkv, axis=2), *operands[3:], is_causal=is_causal
            )
            return out.reshape(-1, length, width)

        baselines = [partial(theirs, ways[-fast], fast) for fast in self.attentions()]
        name += f", {heads} heads{note}" + ", causal" * is_causal
        return Draw(name, ours, inputs + bias, baselines)

    def kept(self, cost: int = 768) -> tuple[Input, int, int, int, str]:
        batch, length = self.tokens(cost)
        length = max(length, 2)  # With one token, XLA would only copy.
        keep = self.randint(2, length)
        indices = Input(lambda _: shuffled(batch, keep, length), True)
        return indices, batch, length, keep, f"{keep} of {shape_name(batch, length)}"

    def sort_tokens(self) -> Draw:
        indices, _, length, _, name = self.kept()
        return Draw(name, partial(jk.sort_tokens, num_tokens=length), [indices], [jnp.sort])

    def sample_tokens(self) -> Draw:
        _, batch, length, keep, name = self.kept()
        sizes = {"shape": (batch,), "num_tokens": length, "keep": keep}
        ours, theirs = (partial(each.sample_tokens, **sizes) for each in (jk, obvious))
        return Draw(name, ours, [Input(lambda key: key)], [theirs])

    def gather_tokens(self, op: str = "gather_tokens") -> Draw:
        width = self.width()
        indices, batch, length, keep, name = self.kept(width)
        counts = (length,) if op == "gather_tokens" else (length, keep)
        inputs = [_normal(self.floats, batch, n, width, is_batched=True) for n in counts]
        inputs.append(Input(lambda key: jnp.sort(indices.make(key)), True))
        return Draw(
            f"{name}x{width} {self.floats}", getattr(jk, op), inputs, [getattr(obvious, op)]
        )

    def scatter_tokens(self) -> Draw:
        return self.gather_tokens("scatter_tokens")

    def pack_tokens(self) -> Draw:
        batch, length = self.tokens()

        def mask(key: jax.Array) -> jax.Array:
            return jnp.arange(length) <= jax.random.randint(key, (batch, 1), 0, length)

        return Draw(
            shape_name(batch, length), jk.pack_tokens, [Input(mask, True)], [obvious.pack_tokens]
        )


OPS = (
    "quantize",
    "dequantize",
    "fake_quantize",
    "layer_norm",
    "skip_layer_norm",
    "embedding_lookup",
    "linear",
    "linear_skip_layer_norm",
    "dot_product_attention",
    "multihead_attention",
    "sort_tokens",
    "sample_tokens",
    "gather_tokens",
    "scatter_tokens",
    "pack_tokens",
)


def draw(op: str, seed: int, usual_tokens: int) -> Draw:
    case = getattr(Drawer(f"{op} {seed}", usual_tokens), op)()
    return case._replace(name=f"{op} {seed}: {case.name}")
