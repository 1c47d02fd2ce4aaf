"""Trains a small GPT on a text's bytes: plain, with token dropping, and quantization-aware.

The last tenth of the text is held out. Losses are in nats for each byte.
"""

import argparse
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk
from jaxkern.demo.passages import positive, read_passages

RECIPE = jk.Recipe(weights=jnp.int4, activations=jnp.int8)
_WAYS = ("plain", "token dropping", "quantization-aware")
_SIZES = {"steps": 1000, "layers": 6, "hidden": 96, "length": 128, "batch": 8}
_HEAD_DIM, _REPORTS, _HELD_OUT_BATCHES = 32, 5, 16


class Gpt(NamedTuple):
    words: jax.Array
    positions: jax.Array
    blocks: list[jk.Block]
    gamma: jax.Array


def new_gpt(layers: int, hidden: int, length: int) -> Gpt:
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    first, *keys = jax.random.split(jax.random.key(0), layers + 1)
    words, positions = jnp.split(0.02 * jax.random.normal(first, (256 + length, hidden)), [256])
    sizes = hidden, hidden // _HEAD_DIM, 4 * hidden
    blocks = [jk.Block.init(k, *sizes, post_norm=False, is_causal=True, dtype=dtype) for k in keys]
    return Gpt(words, positions, blocks, jnp.ones(hidden))


@jax.jit
def loss(gpt: Gpt, windows: jax.Array, kept: jax.Array | None = None) -> jax.Array:
    """`kept` is `[middle layers, batch, keep]`. The first and the last layer see every token."""
    dtype = gpt.blocks[0].dtype
    x = (jk.embedding_lookup(gpt.words, windows[:, :-1]) + gpt.positions).astype(dtype)
    if kept is None:
        x = jk.transformer_stack(gpt.blocks, x)
    else:
        first, *middle, last = (functools.partial(jk.transformer_block, b) for b in gpt.blocks)
        x = first(x)
        for layer, indices in zip(middle, kept, strict=True):
            x = jk.with_token_drop(layer, x, indices)
        x = last(x)
    logits = jk.linear(jk.layer_norm(x, gpt.gamma), gpt.words.astype(dtype), out_format=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def train(
    gpt: Gpt, text: np.ndarray, steps: int, batch: int, drops: bool
) -> Iterator[tuple[int, float, float, Gpt]]:
    """A few times: the step, the seconds in steps, the seconds in the compiler, and the model."""
    length, random = len(gpt.positions), np.random.default_rng(0)
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps, 3e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    @functools.partial(jax.jit, static_argnames="keep")
    def update(gpt: Gpt, state: Any, windows: jax.Array, step: int, keep: int) -> tuple[Gpt, Any]:
        key, shape = jax.random.key(step), (len(gpt.blocks) - 2, batch)
        kept = jk.sample_tokens(key, shape, length, keep) if keep < length else None
        changes, state = optimizer.update(jax.grad(loss)(gpt, windows, kept), state, gpt)
        return optax.apply_updates(gpt, changes), state

    start = -(-length // 4) if drops else length
    state, programs, running, compiling = optimizer.init(gpt), {}, 0.0, 0.0
    for step in range(steps):
        keep = jk.keep_schedule(
            step, start=start, num_tokens=length, total_steps=steps * 9 // 10, stages=4
        )
        windows = text[random.integers(len(text) - length, size=(batch, 1)) + np.arange(length + 1)]
        if keep not in programs:
            before = time.perf_counter()
            programs[keep] = update.lower(gpt, state, windows, step, keep).compile()
            compiling += time.perf_counter() - before
        before = time.perf_counter()
        gpt, state = jax.block_until_ready(programs[keep](gpt, state, windows, step))
        running += time.perf_counter() - before
        if (step + 1) * _REPORTS % steps < _REPORTS:
            yield step + 1, running, compiling, gpt


def held_out_loss(gpt: Gpt, text: np.ndarray, batch: int) -> float:
    """Over windows that are spread evenly, with no token dropped."""
    length = len(gpt.positions)
    starts = np.linspace(0, len(text) - length - 1, _HELD_OUT_BATCHES * batch, dtype=int)
    batches = text[starts.reshape(-1, batch, 1) + np.arange(length + 1)]
    return float(np.mean([loss(gpt, windows) for windows in batches]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    for name, default in _SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"({default})")
    given = parser.parse_args(argv)
    if given.layers < 3 or given.hidden % _HEAD_DIM:
        parser.error(f"--layers must be at least 3, and --hidden a multiple of {_HEAD_DIM}")
    try:
        text = np.frombuffer("\n".join(read_passages(given.text)).encode(), np.uint8)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    training, held_out = np.split(text, [len(text) * 9 // 10])
    if len(held_out) <= given.length:
        parser.exit(1, f"error: {given.text} needs at least {10 * (given.length + 1)} bytes\n")

    print(f"{jax.devices()[0].device_kind}, {len(training):,} bytes to train on")
    for way in _WAYS:
        gpt = new_gpt(given.layers, given.hidden, given.length)
        if way == "quantization-aware":
            gpt = gpt._replace(blocks=jk.quantize_blocks(gpt.blocks, RECIPE, fake=True))
        print(f"\n{way}\n  step  seconds  compiling  held-out loss  once quantized")
        reports = train(gpt, training, given.steps, given.batch, way == "token dropping")
        for step, running, compiling, trained in reports:
            quantized = trained._replace(blocks=jk.quantize_blocks(trained.blocks, RECIPE))
            own, rounded = (held_out_loss(g, held_out, given.batch) for g in (trained, quantized))
            print(f"{step:6}{running:9.1f}{compiling:11.1f}{own:15.3f}{rounded:16.3f}", flush=True)


if __name__ == "__main__":
    main()
