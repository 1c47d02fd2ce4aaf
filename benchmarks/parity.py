"""Compares checkpoints in float32 with sentence-transformers and transformers, which it needs."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import sentence_transformers
import torch
import transformers

import jaxkern as jk
from jaxkern import table
from jaxkern.demo.passages import positive, read_passages

_AWKWARD = ["", " \t", "  Zoë's CAFÉ,\n東京 🙂 ", "[MASK] <mask> and </s>", "a long text " * 400]


def differences(name: str, texts: list[str]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each call that suits the checkpoint, with our result and the peer's."""
    model, peer = jk.models.load(name, dtype=jnp.float32), {"device": "cpu"}
    if not model.head:
        expected = sentence_transformers.SentenceTransformer(name, **peer).float().encode(texts)
        yield "embed", jk.models.embed(model, texts), expected
        return
    if isinstance(model.head, jk.models.SequenceHead):
        pairs = [*itertools.pairwise(texts), (texts[-1], texts[-1])]
        expected = sentence_transformers.CrossEncoder(name, **peer).float().predict(pairs)
        yield "score", jk.models.score(model, pairs), expected

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    theirs = kind.from_pretrained(name, dtype=torch.float32)
    few = [*texts[:3], *texts[-3:]]  # A language model's logits are large.
    inputs = tokenizer(few, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        output = theirs(**inputs)
    expected = output.logits if "logits" in output else torch.stack(output[:2], dim=-1)
    ids, real, types = model.tokenize(few)
    rows = real if expected.ndim == 3 else slice(None)
    yield "logits", np.asarray(model.logits(ids, real, types))[rows], expected.numpy()[rows]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parity", description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, a passage a line")
    parser.add_argument("models", nargs="+", help="checkpoints' names or folders")
    parser.add_argument("--count", type=positive, default=32, help="passages to take (32)")
    arguments = parser.parse_args()
    try:
        texts = [*read_passages(arguments.text)[: arguments.count], *_AWKWARD]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    rows = [
        (name, call, f"{np.abs(ours - theirs).max():.1e}", f"{np.abs(theirs).max():.3g}")
        for name in arguments.models
        for call, ours, theirs in differences(name, texts)
    ]
    print(table.as_text(("", "call", "largest difference", "largest value"), rows))


if __name__ == "__main__":
    main()
