"""Measures each recipe against the float32 model, on your text.

A masked language model gives the KL divergence at masked tokens, a causal one its perplexity, and
any other encoder the cosine of its mean-pooled embeddings.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern import table
from jaxkern.demo.passages import positive, read_passages
from jaxkern.models import Model, Normalize, Pooling
from jaxkern.models.model import in_dtype

_LENGTH, _BATCH, _MASKED_SHARE = 128, 16, 0.15
WEIGHT_ONLY = {"int8 weights": jk.Recipe(jnp.int8)} | {
    f"int4 weights, groups of {n}": jk.Recipe(jk.Format(jnp.int4, group_size=n, symmetric=False))
    for n in (32, 128)
}


def precisions(model: Model, calibration: Sequence[str]) -> Iterator[tuple[str, Model, str | None]]:
    """A name, the model and its implementation. On a GPU, each recipe also runs on the fallback."""
    yield str(jnp.dtype(model.blocks[0].dtype)), model, None
    recipes = [("fp8", "fp8", None), ("int8", "int8", None)]
    if calibration:
        recipes += [("int8, calibrated", "int8", calibration), ("mixed", "mixed", calibration)]
    recipes += [(name, recipe, None) for name, recipe in WEIGHT_ONLY.items()]
    for name, recipe, texts in recipes:
        quantized = jk.models.quantize(model, recipe, calibration=texts)
        yield name, quantized, None
        if jax.default_backend() == "gpu":
            yield f"{name}, fallback", quantized, "xla"


@functools.partial(jax.jit, static_argnames="implementation")
def embed(model: Model, ids: jax.Array, real: jax.Array, implementation: str | None) -> jax.Array:
    """The mean over the real tokens, at unit length."""
    return Pooling((Normalize(),))(model(ids, real, implementation=implementation), real)


def _masked(model: Model, ids: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids with some replaced by the mask token, and where those are."""
    added = json.loads(model.tokenizer.definition)["added_tokens"]
    special = {token["content"]: token["id"] for token in added if token["special"]}
    mask_id = special.get("[MASK]", special.get("<mask>"))
    if mask_id is None:
        raise ValueError("the tokenizer has neither [MASK] nor <mask>")
    chosen = np.random.default_rng(0).random(ids.shape) < _MASKED_SHARE
    chosen &= real & ~np.isin(ids, list(special.values()))
    return np.where(chosen, mask_id, ids), chosen


@jax.jit
def _token_figures(logits: jax.Array, truth: jax.Array, ids: jax.Array) -> jax.Array:
    """At each token, the KL divergence from `truth` and the next token's surprisal."""
    ours, truth = jax.nn.log_softmax(logits), jax.nn.log_softmax(truth)
    following = jnp.take_along_axis(ours, jnp.roll(ids, -1, axis=1)[..., None], axis=-1)
    return jnp.stack([(jnp.exp(truth) * (truth - ours)).sum(axis=-1), -following[..., 0]], -1)


def report(model: Model, scored: Sequence[str], calibration: Sequence[str]) -> str:
    if model.head and model.head.labels:
        model = dataclasses.replace(model, head=None)
    if model.tokenizer and model.tokenizer.max_length > _LENGTH:
        shorter = dataclasses.replace(model.tokenizer, max_length=_LENGTH)
        model = dataclasses.replace(model, tokenizer=shorter)
    ids, real, _ = model.tokenize(scored)
    is_causal = model.blocks[0].is_causal
    counted = real & np.pad(real[:, 1:], [(0, 0), (0, 1)])
    if model.head and not is_causal:
        ids, counted = _masked(model, ids, real)
    if model.head and not counted.any():
        raise ValueError("the text is too short: it leaves no token to predict")

    def run(model: Model, implementation: str | None, rows: slice) -> jax.Array:
        f = Model.logits if model.head else embed
        return f(model, ids[rows], real[rows], implementation=implementation)

    exact = in_dtype(model, jnp.float32)
    variants = [("float32", exact, "xla"), *precisions(model, calibration)]
    figures = {name: [] for name, *_ in variants}
    for start in range(0, len(ids), _BATCH):
        rows = slice(start, start + _BATCH)
        with jax.default_matmul_precision("float32"):
            truth = run(exact, "xla", rows)
        for name, variant, implementation in variants:
            got = truth if variant is exact else run(variant, implementation, rows)
            if model.head:
                figures[name].append(
                    np.asarray(_token_figures(got, truth, ids[rows]))[counted[rows]]
                )
            else:
                figures[name].append(np.asarray(got * truth).sum(axis=-1, keepdims=True))
    means = {name: np.concatenate(parts).mean(axis=0) for name, parts in figures.items()}

    def cells(mean: np.ndarray) -> dict[str, str]:
        if not model.head:
            return {f"mean cosine over {len(ids)} passages": f"{mean[0]:.4f}"}
        kl = {f"KL over {counted.sum()} tokens": f"{mean[0]:.4f}"}
        change = np.exp(mean[1] - means["float32"][1]) - 1
        return kl | ({"perplexity": f"{np.exp(mean[1]):.2f} ({change:+.2%})"} if is_causal else {})

    rows = [(name, *cells(mean).values()) for name, mean in means.items()]
    return table.as_text(("", *cells(means["float32"])), rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, a passage a line")
    parser.add_argument("models", nargs="+", help="checkpoints' names or folders")
    parser.add_argument("--scored", type=positive, default=256, help="passages to score (256)")
    parser.add_argument(
        "--calibration", type=positive, default=32, help="other passages to calibrate on (32)"
    )
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="to compute in"
    )
    arguments = parser.parse_args(argv)
    try:
        passages = list(dict.fromkeys(read_passages(arguments.text)))
        if len(passages) < 2:
            raise ValueError(f"{arguments.text} needs a passage to score and another to calibrate")
        shuffled = [passages[i] for i in np.random.default_rng(0).permutation(len(passages))]
        split = min(arguments.calibration, len(shuffled) // 2)
        print(f"{jax.devices()[0].device_kind}, calibrating on {split} passages")
        for name in arguments.models:
            scored = shuffled[split:][: arguments.scored]
            model = jk.models.load(name, dtype=arguments.dtype)
            print(f"\n{name}\n{report(model, scored, shuffled[:split])}", flush=True)
    except (OSError, TypeError, ValueError, ModuleNotFoundError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
