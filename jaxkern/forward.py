"""One pass through blocks, with the public ops alone.

Between two halves of blocks, one kernel adds, normalizes and writes what the next half starts on.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax

from jaxkern.block import Block, Dense, Norm
from jaxkern.fake import FakeBlock, for_one_call
from jaxkern.formats import Format
from jaxkern.layout import Layout
from jaxkern.ops.linear import linear
from jaxkern.ops.linear_norm import linear_skip_layer_norm
from jaxkern.ops.multihead import multihead_attention
from jaxkern.ops.norm import layer_norm, skip_layer_norm
from jaxkern.ops.quantize import fake_quantize, quantize
from jaxkern.qarray import Operand, QArray


class _Stream(NamedTuple):
    x: Operand  # The input of a half's first matmul.
    residual: Operand


class _Rounding(NamedTuple):
    """What becomes of an activation."""

    written: Any  # The format that its op is asked for.
    fake: Format | None = None  # The one that `fake_quantize` then applies.

    @classmethod
    def of(cls, block: Block, fmt: Format | None) -> "_Rounding":
        return cls(block.dtype, fmt) if isinstance(block, FakeBlock) else cls(fmt or block.dtype)


class _Entry(NamedTuple):
    """What a half needs of its stream."""

    norm: dict[str, Any] | None  # Keywords for the norm that precedes it, if one does.
    x: _Rounding
    residual: _Rounding
    dtype: Any


def norm_keywords(block: Block, norm: Norm) -> dict[str, Any]:
    return {"gamma": norm.gamma, "beta": norm.beta, "epsilon": block.epsilon, "rms": block.rms}


def _entry(block: Block, norm: Norm, first: Dense, last: Dense) -> _Entry:
    before = None if block.post_norm else norm_keywords(block, norm)
    x, residual = (_Rounding.of(block, fmt) for fmt in (first.input_format, last.skip_format))
    return _Entry(before, x, residual, block.dtype)


def _attention_entry(block: Block) -> _Entry:
    return _entry(block, block.attention_norm, block.qkv, block.attention_out)


def _weight(block: Block, site: Dense) -> Operand:
    return site.weight if isinstance(site.weight, QArray) else site.weight.astype(block.dtype)


class Forward:
    """Call it once.

    Attributes:
        inputs: For each block, each site's input.
        skips: Likewise, the residual stream that a site's product is added to.
    """

    def __init__(self, layout: Layout, implementation: str | None) -> None:
        self.implementation = implementation
        self._attention: dict[str, Any] = layout.attention | {"implementation": implementation}
        self._common: dict[str, Any] = {"lengths": layout.lengths, "implementation": implementation}
        self.inputs: list[dict[str, Operand]] = []
        self.skips: list[dict[str, Operand]] = []

    def __call__(
        self,
        blocks: Sequence[Block],
        x: jax.Array,
        *,
        addend: jax.Array | None = None,
        input_norm: Norm | None = None,
        output_norm: Norm | None = None,
        output_dtype: Any = None,
    ) -> jax.Array:
        """`output_norm(blocks(input_norm(x + addend)))`, where `input_norm` needs an `addend`."""
        blocks = for_one_call(blocks, input_norm, self.implementation)
        first, last = blocks[0], blocks[-1]
        entries = list(map(_attention_entry, blocks))
        norm = norm_keywords(last, output_norm) if output_norm else None
        output = _Rounding(output_dtype or last.dtype)
        entries.append(_Entry(norm, output, _Rounding(last.dtype), last.dtype))

        if addend is None:
            stream = self._enter(x.astype(first.dtype), entries[0])
        else:
            keywords = norm_keywords(first, input_norm or first.attention_norm)
            add = functools.partial(skip_layer_norm, x, addend)
            stream = self._join(add, keywords, input_norm is not None, entries[0])
        for block, following in zip(blocks, entries[1:], strict=True):
            stream = self._block(block, stream, following)
        return cast(jax.Array, stream.x)

    def _enter(self, x: jax.Array, entry: _Entry) -> _Stream:
        """For floats that no kernel has written in the formats of `entry`."""

        def rounded(fmt: Any) -> Operand:
            return quantize(x, fmt, **self._common) if isinstance(fmt, Format) else x.astype(fmt)

        if entry.norm is None:
            return self._stream(rounded(entry.x.written), rounded(entry.residual.written), entry)
        normed = layer_norm(x, **entry.norm, out_format=entry.x.written, **self._common)
        return self._stream(normed, rounded(entry.residual.written), entry)

    def _finished(self, x: Any, rounding: _Rounding) -> Operand:
        if rounding.fake is None:
            return x
        return fake_quantize(x, rounding.fake, implementation=self.implementation)

    def _stream(self, x: Operand, residual: Operand, entry: _Entry) -> _Stream:
        return _Stream(self._finished(x, entry.x), self._finished(residual, entry.residual))

    def _join(
        self, add: Callable[..., Any], norm: dict[str, Any], post_norm: bool, entry: _Entry
    ) -> _Stream:
        """Calls `add`, an op that ends in a norm. `norm` counts only with `post_norm`."""
        add = functools.partial(add, post_norm=post_norm, **self._common)
        if post_norm == (entry.norm is None):  # There is exactly one norm here.
            formats = {"out_format": entry.x.written, "residual_format": entry.residual.written}
            x, residual = add(**entry.norm or norm, **formats)
            return self._stream(x, residual, entry)
        _, x = add(**norm, out_format=entry.dtype, residual_format=entry.dtype)
        return self._enter(x, entry)

    def _block(self, block: Block, stream: _Stream, following: _Entry) -> _Stream:
        fast: dict[str, Any] = {"fast_accumulation": block.fast_accumulation}

        def end_half(x: Operand, site: Dense, skip: Operand, norm: Norm, entry: _Entry) -> _Stream:
            add = functools.partial(
                linear_skip_layer_norm, x, _weight(block, site), skip, bias=site.bias, **fast
            )
            return self._join(add, norm_keywords(block, norm), block.post_norm, entry)

        rounding = _Rounding.of(block, block.attention_out.input_format)
        attended = multihead_attention(
            stream.x,
            _weight(block, block.qkv),
            block.qkv.bias,
            num_heads=block.num_heads,
            is_causal=block.is_causal,
            out_format=rounding.written,
            **fast,
            **self._attention,
        )
        attended = self._finished(attended, rounding)
        entry = _entry(block, block.mlp_norm, block.mlp_in, block.mlp_out)
        middle = end_half(
            attended, block.attention_out, stream.residual, block.attention_norm, entry
        )
        rounding = _Rounding.of(block, block.mlp_out.input_format)
        activated = linear(
            middle.x,
            _weight(block, block.mlp_in),
            block.mlp_in.bias,
            activation=block.activation,
            out_format=rounding.written,
            **fast,
            **self._common,
        )
        activated = self._finished(activated, rounding)
        self.inputs.append(
            {"qkv": stream.x, "attention_out": attended, "mlp_in": middle.x, "mlp_out": activated}
        )
        self.skips.append({"attention_out": stream.residual, "mlp_out": middle.residual})
        return end_half(activated, block.mlp_out, middle.residual, block.mlp_norm, following)
