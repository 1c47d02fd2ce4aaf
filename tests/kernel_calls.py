"""Small calls that between them reach every kernel, with ids and lengths that are out of range.

initcheck takes what Hopper stores with TMA for unwritten, so only TMA may read such a result. The
exception is "stack-padded", which `make sanitize` leaves out of that check.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from tests.oracles import FP8, INT4, INT8, exact, format_of, grouped, in_groups, normal, stored

LENGTHS = np.int32([2**31 - 1, -3, 5, -(2**31)])


@dataclasses.dataclass(eq=False)
class KernelCall:
    op: Callable
    arguments: dict  # Those that are traced.
    options: dict = dataclasses.field(default_factory=dict)
    card: str = "9.0"
    tolerance: float = 0.02  # Where there is rounding, a few codes differ by a step.

    def __call__(self, arguments, implementation="cuda"):
        with jk.plan_for(self.card):
            return self.op(**arguments, **self.options, implementation=implementation)

    def defined(self, results):
        """Each result in float64, with zeros in rows that may hold anything."""
        arrays = jax.tree.leaves(results, lambda x: isinstance(x, jk.QArray))
        with np.errstate(invalid="ignore"):
            arrays = list(map(exact, arrays))
        if (lengths := self.arguments.get("lengths")) is None:
            return arrays
        real = np.arange(arrays[0].shape[1]) < lengths[:, None]
        return [np.where(real[..., None], x, 0) for x in arrays]


def _make(name, *shape, kind="bf16"):
    return stored(normal(name, *shape, deviation=0.25), kind)


def _wild(name, count, *shape):
    """Indices below `count`, and some that are not."""
    indices = np.abs(normal(name, *shape) * count).astype(np.int32) % count
    indices[..., :4] = -1, count, 2**31 - 1, -(2**31)
    return indices


def _gradients(op, floats, others, implementation, **options):
    def total(floats):
        out = op(**floats, **others, **options, implementation=implementation)
        return jnp.sin(jax.tree.leaves(out)[0].astype(jnp.float32) + 1).sum()

    return jax.grad(total)(floats)


def _backward(op, floats, others=None, card="9.0", **options):
    arguments = {"floats": floats, "others": others or {}}
    return KernelCall(functools.partial(_gradients, op), arguments, options, card)


def _under_jvp(x, weight, implementation):
    """The forward pass that keeps its product."""
    linear = functools.partial(jk.linear, activation="gelu_tanh", implementation=implementation)
    return jax.jvp(lambda x: linear(x, weight), (x,), (x,))[0]


def _rows():
    def quantize(width, fmt):
        x = {"x": _make("x", 4, 7, width), "lengths": LENGTHS}
        return KernelCall(jk.quantize, x, {"fmt": fmt})

    def norm(width, kind, **options):
        x = {name: _make(name, 4, 7, width, kind=kind) for name in ("x", "skip")}
        terms = {name: _make(name, width) for name in ("gamma", "beta")}
        return KernelCall(jk.skip_layer_norm, x | terms | {"lengths": LENGTHS}, options)

    nibbles = in_groups(normal("table", 9, 70), grouped("int4-asymmetric", 32))
    alone = {"x": _make("x", 4, 301, 1000), "gamma": _make("gamma", 1000), "lengths": LENGTHS}
    ids, static = {"ids": _wild("ids", 9, 3, 200)}, format_of("int8-static")
    return {
        "quantize": quantize(1001, INT8),
        "quantize-groups": quantize(256, grouped("int4-asymmetric", 32)),
        "quantize-small-groups": quantize(35, jk.Format(INT4, group_size=3)),
        "quantize-in-parts": quantize(50_001, FP8),
        "dequantize": KernelCall(jk.dequantize, {"q": nibbles}),
        "lookup": KernelCall(jk.embedding_lookup, {"table": nibbles, "offset": np.int32(-1)} | ids),
        "lookup-backward": _backward(jk.embedding_lookup, {"table": _make("t", 9, 72)}, ids),
        "norm": norm(1001, "bf16", out_format=INT8),
        "norm-alone": KernelCall(jk.layer_norm, alone),
        "norm-int8": norm(768, "int8-static", out_format=static, residual_format=static),
        "norm-in-parts": norm(50_001, "f16", out_format=INT8),
        "norm-backward": _backward(
            jk.layer_norm, {"x": _make("x", 37, 264), "gamma": _make("gamma", 264)}
        ),
    }


def _tokens():
    def sample(bits, implementation):
        key = jax.random.wrap_key_data(bits)
        return jk.sample_tokens(key, 3, 333, 100, implementation=implementation)

    def repack(mask, implementation):
        packing = jk.pack_tokens(mask, implementation=implementation)
        return packing.unpack(packing.pack(jnp.arange(mask.size).reshape(mask.shape)))

    distinct = np.arange(300, dtype=np.int32) * 7 % 333
    unsorted = np.stack([distinct, distinct // 2, _wild("indices", 333, 300)])

    def tokens(keep, width):
        return {"x": _make("x", 3, 33, width), "indices": _wild("indices", 33, 3, keep)}

    def scatter(keep, width):
        part = {"part": _make("part", 3, keep, width)}
        return KernelCall(jk.scatter_tokens, tokens(keep, width) | part)

    calls = {
        "sort": KernelCall(jk.sort_tokens, {"indices": unsorted}, {"num_tokens": 333}),
        "sample": KernelCall(sample, {"bits": np.uint32([1, 2])}),
        "gather": KernelCall(jk.gather_tokens, tokens(20, 50)),
        "scatter": scatter(40, 3001),
        "scatter-few": scatter(20, 50),
        "pack": KernelCall(repack, {"mask": normal("mask", 139, 45) > 0}),
        "pack-long": KernelCall(repack, {"mask": normal("mask", 3, 4500) > 0}),
    }
    return {name: dataclasses.replace(call, tolerance=0) for name, call in calls.items()}


def _matmuls():
    def operands(rows, kind, weight=None):
        weight = weight or _make("weight", 208, 384, kind=kind)
        x = {"x": _make("x", 4, rows, 384, kind=kind), "lengths": LENGTHS}
        return x | {"weight": weight, "bias": _make("bias", 208)}

    def with_norm(rows):
        norm = {"skip": _make("skip", 4, rows, 208), "gamma": _make("gamma", 208)}
        return KernelCall(jk.linear_skip_layer_norm, operands(rows, "int8") | norm)

    nibbles = in_groups(normal("weight", 208, 384, deviation=0.25), grouped("int4-asymmetric", 64))
    floats = {"x": _make("x", 1001, 384), "weight": _make("weight", 208, 384)}
    return {
        "linear": KernelCall(jk.linear, operands(401, "fp8"), {"activation": "gelu_erf"}),
        "linear-few-rows": KernelCall(jk.linear, operands(1, "bf16")),
        "linear-portable": KernelCall(jk.linear, operands(401, "int8"), card="8.0"),
        "linear-norm": with_norm(401),
        "linear-norm-few-rows": with_norm(1),
        "weight-only": KernelCall(jk.linear, operands(401, "bf16", nibbles)),
        "weight-only-few-rows": KernelCall(jk.linear, operands(3, "bf16", nibbles)),
        "linear-and-product": KernelCall(_under_jvp, floats),
        "linear-backward": _backward(jk.linear, floats, card="8.0", activation="gelu_tanh"),
    }


def _attention():
    def heads(queries, keys, kind="bf16"):
        pair = {name: _make(name, 4, keys, 2, 64, kind=kind) for name in ("key", "value")}
        return pair | {"query": _make("query", 4, queries, 2, 64, kind=kind)}

    def in_tf32(**arguments):
        with jax.default_matmul_precision("tensorfloat32"):
            return jk.dot_product_attention(**arguments)

    def multihead(batch, length):
        x = {"x": _make("x", batch, length, 512), "qkv_weight": _make("w", 192, 512)}
        lengths = {"lengths": np.resize(LENGTHS, batch)}
        return KernelCall(jk.multihead_attention, x | lengths, {"num_heads": 2})

    op, lengths = jk.dot_product_attention, {"key_value_seq_lengths": LENGTHS}
    both = lengths | {"query_seq_lengths": LENGTHS[[0, 2, 0, 1]]}
    return {
        "attention": KernelCall(op, heads(201, 301) | both),
        "attention-bias": KernelCall(op, heads(201, 304) | {"bias": _make("b", 1, 2, 201, 304)}),
        "attention-portable": KernelCall(op, heads(201, 301) | both, card="8.0"),
        "attention-tf32": KernelCall(in_tf32, heads(201, 301, "f32") | both),
        "attention-in-parts": KernelCall(op, heads(1, 3001) | lengths),
        "attention-backward": _backward(op, heads(101, 121), both),  # The forward is portable.
        "attention-backward-portable": _backward(op, heads(101, 151), both, card="8.0"),
        "multihead": multihead(4, 201),
        "multihead-fused": multihead(120, 100),
    }


def _stack():
    def stack(blocks, x, mask, implementation):
        return jk.transformer_stack(blocks, x, padding_mask=mask, implementation=implementation)

    block = jk.Block.init(jax.random.key(0), 64, 2, 128).quantize("int8")
    arguments = {"blocks": [block] * 2, "x": _make("x", 12, 50, 64)}
    return {
        "stack-portable": KernelCall(stack, arguments | {"mask": None}, card="8.0"),
        "stack-padded": KernelCall(stack, arguments | {"mask": normal("mask", 12, 50) > -1}),
    }


@functools.cache
def kernel_calls():
    """Their arguments are NumPy's."""
    with jax.default_device("cpu"):
        calls = _rows() | _tokens() | _matmuls() | _attention() | _stack()
    for call in calls.values():
        call.arguments = jax.device_get(call.arguments)
    return calls
