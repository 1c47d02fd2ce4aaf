"""A wrong shape, dtype or option is an error at trace time that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests.examples import examples
from tests.oracles import BF16, F16, FP8, INT8


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


WRONG = {
    "quantize": {
        "x": [
            ones(4, dtype=int),
            ones(),
            ones(3, 0),
            "text",
            None,
            jk.QArray(ones(4, dtype=INT8), 1),
        ],
        "fmt": [
            BF16,
            None,
            "int3",
            jk.Format(INT8, scale=ones(5)),
            jk.Format(INT8, premultiply=ones(5)),
        ],
        "lengths": [ones(4), ones(4, 6, dtype=int)],
        "implementation": ["triton", True],
    },
    "dequantize": {"q": [ones(4)], "dtype": [INT8, None]},
    "layer_norm": {"gamma": [None, ones(63), ones(1, 64)], "out_format": [jnp.int32, 8]},
    "skip_layer_norm": {
        "skip": [ones(4, 6, 32), ones(64)],
        "beta": [ones(64, dtype=int)],
        "bias": [ones(3)],
        "epsilon": [-1, "small", np.nan, None],
        "rms": ["yes"],
        "post_norm": [None],
        "residual_format": [jnp.float8_e5m2],
    },
    "embedding_lookup": {
        "table": [ones(4), ones(2, 3, 4), ones(0, 4), ones(4, 4, dtype=int)],
        "ids": [ones(4), ones(4, dtype=bool)],
        "offset": [1.5, [1, 2], 2**32],
        "dtype": [FP8],
    },
    "sort_tokens": {"indices": [3, ones(4)], "num_tokens": [0, 2.5, None]},
    "gather_tokens": {
        "x": ["text", jk.QArray(ones(4, 6, dtype=INT8), 1)],
        "indices": [2, ones(4, 3), ones(3, 3, dtype=int), ones(4, 6, 64, 1, dtype=int)],
    },
    "scatter_tokens": {"part": [ones(4, 2, 64), ones(4, 3, 64, dtype=F16), None]},
    "pack_tokens": {"padding_mask": [ones(4, dtype=bool), ones(0, 4, dtype=bool), ones(2, 4)]},
    "linear": {
        "weight": [ones(64, 32), ones(64), ones(2, 64, 64)],
        "bias": [ones(32)],
        "activation": ["gelu", jax.nn.relu],
        "fast_accumulation": [1],
        "out_format": [jk.Format(INT8, scale=ones(7, 1))],
    },
    "linear_skip_layer_norm": {"skip": [ones(4, 6, 32)], "gamma": [ones(32)], "bias": [ones(3)]},
    "dot_product_attention": {
        "query": [ones(6, 32)],
        "key": [ones(4, 6, 2, 16), ones(3, 6, 2, 32), ones(4, 6, 2, 32, dtype=F16)],
        "value": [ones(4, 5, 2, 32)],
        "bias": [ones(4, 6), ones(2, 4, 2, 6, 6), ones(6, dtype=bool)],
        "mask": [ones(6, 6), ones(5, dtype=bool)],
        "scale": [np.inf, ones(2)],
        "is_causal": [ones(6, 6, dtype=bool)],
        "query_seq_lengths": [ones(3, dtype=int)],
        "key_value_seq_lengths": [ones(4)],
        "local_window_size": [-1, (1, 2, 3), 1.5],
        "segment_ids": [ones(4, 5, dtype=int)],
    },
    "multihead_attention": {
        "x": [ones(64)],
        "qkv_weight": [ones(64, 192), ones(64, 2, 64)],
        "qkv_bias": [ones(64)],
        "bias_qk": [ones(6, 6), ones(4, 3, 6, 6)],
        "mask": [ones(4, 6, dtype=bool)],
        "num_heads": [3, 0, 2.0],
        "lengths": [ones(6, dtype=int)],
    },
}


@pytest.mark.parametrize(
    ("name", "argument"), [(name, argument) for name in WRONG for argument in WRONG[name]]
)
def test_ops(name, argument):
    example = examples()[name]
    good = example.batched | example.shared | example.options
    for value in WRONG[name][argument]:
        with pytest.raises((TypeError, ValueError), match=rf"^{argument}\b.*\bgot\b"):
            jax.eval_shape(lambda value=value: example.op(**good | {argument: value}))


@pytest.mark.parametrize(
    ("argument", "f"),
    [
        ("dtype", lambda: jk.Format(BF16)),
        ("group_size", lambda: jk.Format(INT8, group_size=0)),
        ("symmetric", lambda: jk.Format(FP8, symmetric=False)),
        ("full_range", lambda: jk.Format(INT8, scale=1, full_range=True)),
        ("scale", lambda: jk.Format(INT8, scale=0)),
        ("scale", lambda: jk.Format(INT8, scale=np.nan)),
        ("scale", lambda: jk.Format(INT8, scale="token")),
        ("qvalue", lambda: jk.QArray(ones(4), 1)),
        ("scale", lambda: jk.QArray(ones(4, 8, dtype=INT8), ones(4))),
        ("offset", lambda: jk.QArray(ones(4, 8, dtype=INT8), 1, ones(3, 1))),
        ("num_heads", lambda: jk.Block.init(jax.random.key(0), 64, 5)),
        ("activation", lambda: jk.Block.init(jax.random.key(0), 8, 1, 8, activation="gelu")),
        ("param_dtype", lambda: jk.Block.init(jax.random.key(0), param_dtype=INT8)),
        ("recipe", lambda: jk.Block.init(jax.random.key(0), 8, 1, 8).quantize("fp4")),
        ("blocks", lambda: jk.quantize_blocks([], "fp8")),
        ("weights", lambda: jk.Recipe({"ffn": INT8})),
        ("activations", lambda: jk.Recipe(INT8, BF16)),
        ("scales", lambda: jk.Recipe(INT8, INT8, scales="batch")),
        ("smooth", lambda: jk.Recipe(INT8, smooth=True)),
        ("smooth", lambda: jk.Recipe(INT8, {"qkv": INT8}, smooth={"mlp_in": True})),
        ("smooth", lambda: jk.Recipe(INT8, INT8, smooth=0.5)),
        ("residual", lambda: jk.Recipe(residual=jk.Format(INT8, symmetric=False), scales="bound")),
        ("embedding", lambda: jk.Recipe(embedding=BF16)),
        ("layers", lambda: jk.Recipe(layers=["fp8"])),
        ("layers", lambda: jk.Recipe(layers={0: None})),
        ("layers", lambda: jk.Recipe(layers={0: jk.Recipe(embedding=INT8)})),
    ],
)
def test_constructors(argument, f):
    with pytest.raises((TypeError, ValueError), match=argument):
        f()


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("x", ones(2, 3, 16)),
        ("padding_mask", ones(2, 3)),
        ("padding_mask", ones(2, 1, 1, 3, dtype=bool)),
        ("bias", ones(2, 3)),
        ("bias", ones(2, 5, 3, 3)),
        ("lengths", [1, 2, 3]),
        ("block", []),
    ],
)
def test_block(argument, value):
    good = {"block": jk.Block.init(jax.random.key(0), 8, 1, 8), "x": ones(2, 3, 8)}
    with pytest.raises((TypeError, ValueError), match=rf"^{argument}\b.*\bgot\b"):
        jax.eval_shape(lambda: jk.transformer_block(**good | {argument: value}))
