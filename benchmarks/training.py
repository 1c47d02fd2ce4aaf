"""The loss and the gradients of 12 BERT-base blocks in bfloat16."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import harness
from benchmarks.results import Times
from jaxkern import codec
from jaxkern.demo import plain

# The batch, the longest sequence and the shortest.
_BATCHES = [(64, 512, 512), (256, 128, 128), (64, 512, 32), (8, 128, 128)]


def _stack(blocks: Sequence[jk.Block], x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    return jk.transformer_stack(blocks, x, lengths=lengths)


def _dropping(blocks: Sequence[jk.Block], x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    first, *middle, last = (functools.partial(jk.transformer_block, block) for block in blocks)
    batch, length, _ = x.shape
    kept = jk.sample_tokens(jax.random.key(0), (len(middle), batch), length, length // 2)
    x = first(x, lengths=lengths)
    for layer, indices in zip(middle, kept, strict=True):
        x = jk.with_token_drop(layer, x, indices, lengths=lengths)
    return last(x, lengths=lengths)


_FORWARDS = {"JAX": plain.stack, "jaxkern": _stack, "Half dropped": _dropping}


def _compile(forward: Callable[..., jax.Array], *args: Any) -> Any:
    def loss(blocks: Any, x: jax.Array, lengths: jax.Array | None, target: jax.Array) -> jax.Array:
        return (codec.decode(forward(blocks, x, lengths)) * target).mean()

    return harness.compiled(jax.value_and_grad(loss), *args)


def times() -> Times:
    blocks = [plain.cast(jk.Block.init(key)) for key in jax.random.split(jax.random.key(0), 12)]
    cases = {}
    with ThreadPoolExecutor() as pool:
        for batch, length, shortest in _BATCHES:
            lengths = np.random.default_rng(0).integers(shortest, length + 1, batch, np.int32)
            real = np.arange(length) < lengths[:, None]
            x, target = (harness.normal(seed, batch, length, 768) for seed in (0, 1))
            args = blocks, x, None if real.all() else jnp.asarray(lengths), target * real[..., None]
            futures = {name: pool.submit(_compile, f, *args) for name, f in _FORWARDS.items()}
            cases[harness.batch_name(real)] = futures

    def timed(programs: dict[str, Any]) -> dict[str, float]:
        ours, theirs = (programs[name].result()()[1][0].qkv.weight for name in ("jaxkern", "JAX"))
        error = codec.relative_error(ours, theirs)
        harness.require_close("the first block's gradient", error, 0.05)
        return {name: harness.milliseconds(each.result()) for name, each in programs.items()}

    return {case: timed(programs) for case, programs in cases.items()}
