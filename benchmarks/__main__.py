"""Times jaxkern beside the best plain JAX, and whole encoders also beside PyTorch."""

import argparse
from collections.abc import Sequence

import jax

from benchmarks import (
    attention,
    attention_shapes,
    backward,
    embedding,
    harness,
    linear,
    linear_shapes,
    models,
    norm,
    other_cards,
    quantize,
    results,
    tokens,
    training,
    weight_only,
)
from jaxkern import dispatch, table

OPS = {
    "quantize": quantize,
    "norm": norm,
    "embedding": embedding,
    "tokens": tokens,
    "linear": linear,
    "linear_shapes": linear_shapes,
    "weight_only": weight_only,
    "other_cards": other_cards,
    "attention": attention,
    "attention_shapes": attention_shapes,
    "backward": backward,
}
WHOLE = {"models": models, "training": training}


def _measure(name: str) -> results.Group:
    times = WHOLE[name].times() if name in WHOLE else harness.run(OPS[name].cases())
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "unit": "ms" if name in WHOLE else "µs",
        "times": {case: {n: round(t, 3) for n, t in row.items()} for case, row in times.items()},
    }


def main(arguments: Sequence[str] | None = None) -> None:
    # Ops come last, because the profiler that times them slows down every later launch.
    groups = [*WHOLE, *OPS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; by default all")
    parser.add_argument("--save", action="store_true", help="write them to benchmarks/results.json")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - set(groups):
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(groups)}")
    if options.save and (jax.default_backend() != "gpu" or dispatch.planned()):
        parser.error("--save needs a GPU, and no JAXKERN_PLAN_FOR")

    plan = f", planned for {dispatch.target_card()}" if dispatch.planned() else ""
    print(f"{jax.devices()[0].device_kind}{plan}, with JAX {jax.__version__}\n", flush=True)
    for name in sorted(set(options.groups or groups), key=groups.index):
        group = _measure(name)
        print(table.as_text(*results.tabulate(group)), end="\n\n", flush=True)
        if options.save:
            results.save(name, group)


if __name__ == "__main__":
    main()
