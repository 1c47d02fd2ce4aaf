"""The loss and the gradients of 12 BERT-base blocks in bfloat16."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.harness import normal
from jaxkern import codec, table
from jaxkern.demo import measure, plain

# The batch, the longest sequence and the shortest.
BATCHES = [(64, 512, 512), (256, 128, 128), (64, 512, 32), (8, 128, 128)]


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


_FORWARDS = {"plain JAX": plain.stack, "jaxkern": _stack, "half the tokens dropped": _dropping}


def _compile(forward: Callable[..., jax.Array], *args: Any) -> Any:
    def loss(blocks: Any, x: jax.Array, lengths: jax.Array | None, target: jax.Array) -> jax.Array:
        return (codec.decode(forward(blocks, x, lengths)) * target).mean()

    return jax.jit(jax.value_and_grad(loss)).lower(*args).compile()


def reports() -> Iterator[str]:
    blocks = [plain.cast(jk.Block.init(key)) for key in jax.random.split(jax.random.key(0), 12)]
    for batch, length, shortest in BATCHES:
        lengths = np.random.default_rng(0).integers(shortest, length + 1, batch, np.int32)
        real = np.arange(length) < lengths[:, None]
        x, target = normal(0, batch, length, 768), normal(1, batch, length, 768) * real[..., None]
        args = blocks, x, None if real.all() else jnp.asarray(lengths), target
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(_compile, forward, *args) for forward in _FORWARDS.values()]
        programs = [future.result() for future in futures]
        theirs, ours = (program(*args)[1][0].qkv.weight for program in programs[:2])
        if not (error := float(codec.relative_error(ours, theirs))) < 0.05:
            raise AssertionError(f"the first block's gradient is {error:.1%} off plain JAX's")
        times = [measure.wall_seconds(program, *args) for program in programs]
        sizes = (program.memory_analysis().temp_size_in_bytes for program in programs)
        rows = [
            (name, f"{1e3 * time:.1f}", f"{times[0] / time:.2f}x", f"{size / 1e9:.1f}")
            for name, time, size in zip(_FORWARDS, times, sizes, strict=True)
        ]
        title = f"{batch} x {length}, {real.mean():.0%} real; the gradients differ by {error:.1%}"
        yield f"{title}\n{table.as_text(('step', 'ms', 'speed', 'GB'), rows)}"
