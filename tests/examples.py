"""One call of each op, for the tests that hold for all of them. A new op adds a line."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.oracles import FP8, exact, grouped, in_groups, normal, stored

BATCH = 4
_NOT_SMOOTH = (jk.quantize, jk.fake_quantize, jk.dequantize, jk.sort_tokens, jk.pack_tokens)


@dataclasses.dataclass(eq=False)
class Example:
    op: Callable
    batched: dict  # Arguments whose first axis is the batch.
    shared: dict
    options: dict
    handlers: list[str]  # The custom calls that it lowers to.

    def __call__(self, batched, shared, implementation=None):
        return self.op(**batched, **shared, **self.options, implementation=implementation)


def examples(kind="bf16", codes="fp8"):
    """`kind` is that of the floats, and `codes` that of the operands that may be quantized."""

    def make(name, *shape, kind=kind):
        return stored(normal(name, *shape, deviation=0.25), kind)

    x, q = make("x", BATCH, 6, 64), make("q", BATCH, 6, 64, kind=codes)
    norm = {"gamma": make("gamma", 64), "beta": make("beta", 64)}
    weight = {"weight": make("weight", 64, 64, kind=codes), "bias": make("bias", 64)}
    nibbles = in_groups(normal("weight", 64, 64, deviation=0.25), grouped("int4-asymmetric", 32))
    heads = {name: make(name, BATCH, 6, 2, 32) for name in ("query", "key", "value")}
    ids = np.arange(BATCH * 6, dtype=np.int32).reshape(BATCH, 6)
    table = {"table": make("table", 20, 64, kind=codes)}
    qkv = {"qkv_weight": make("qkv", 192, 64, kind=codes)}
    masks = {"bias": make("bias", BATCH, 1, 1, 6), "key_value_seq_lengths": np.int32([6, 3, 5, 1])}
    static = {"fmt": jk.Format(FP8, scale=np.float32(0.01))}
    tokens = {"x": x, "indices": ids[:, :3] % 7}
    return {
        "quantize": Example(jk.quantize, {"x": x}, {}, {"fmt": FP8}, ["quantize"]),
        "quantize-static": Example(jk.quantize, {"x": x}, static, {}, ["quantize"]),
        "quantize-groups": Example(
            jk.quantize, {"x": x}, {}, {"fmt": grouped("int4-asymmetric", 16)}, ["quantize"]
        ),
        "fake_quantize": Example(jk.fake_quantize, {"x": x}, {}, {"fmt": FP8}, ["quantize"]),
        "dequantize": Example(jk.dequantize, {"q": q}, {}, {}, ["dequantize"]),
        "layer_norm": Example(jk.layer_norm, {"x": x}, norm, {}, ["skip_layer_norm"]),
        "skip_layer_norm": Example(
            jk.skip_layer_norm, {"x": x, "skip": q}, norm, {}, ["skip_layer_norm"]
        ),
        "embedding_lookup": Example(
            jk.embedding_lookup, {"ids": ids}, table, {}, ["embedding_lookup"]
        ),
        "sort_tokens": Example(
            jk.sort_tokens, {"indices": ids * 5 % 24}, {}, {"num_tokens": 24}, ["sort_tokens"]
        ),
        "gather_tokens": Example(jk.gather_tokens, tokens, {}, {}, ["gather_tokens"]),
        "scatter_tokens": Example(
            jk.scatter_tokens,
            tokens | {"part": make("part", BATCH, 3, 64)},
            {},
            {},
            ["scatter_tokens"],
        ),
        "pack_tokens": Example(
            jk.pack_tokens,
            {"padding_mask": ids.reshape(BATCH, 2, 3) % 4 > 0},
            {},
            {},
            ["pack_tokens"],
        ),
        "linear": Example(jk.linear, {"x": q}, weight, {"activation": "gelu_erf"}, ["linear"]),
        "linear-weight-only": Example(
            jk.linear, {"x": x}, {"weight": nibbles}, {}, ["weight_only_linear"]
        ),
        "linear_skip_layer_norm": Example(
            jk.linear_skip_layer_norm,
            {"x": q, "skip": x},
            weight | norm,
            {},
            ["linear_skip_layer_norm"],
        ),
        "dot_product_attention": Example(
            jk.dot_product_attention, heads | masks, {}, {}, ["dot_product_attention"]
        ),
        "multihead_attention": Example(
            jk.multihead_attention,
            {"x": q},
            qkv,
            {"num_heads": 2},
            ["linear", "qkv_attention"],
        ),
    }


with jax.default_device("cpu"):
    NAMES = list(examples())
    DIFFERENTIABLE = [name for name, each in examples().items() if each.op not in _NOT_SMOOTH]
every_op = pytest.mark.parametrize("name", NAMES)


def assert_same(got, expected):
    """Up to the order of rounding, which may move a bfloat16 result by a step."""
    got, expected = (
        jax.tree.leaves(x, lambda x: isinstance(x, jk.QArray)) for x in (got, expected)
    )
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(exact(a), exact(b), rtol=2**-7, atol=1e-3)
