"""Times jaxkern beside the best plain JAX, in the same run."""

import argparse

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
    quantize,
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
    "attention": attention,
    "attention_shapes": attention_shapes,
    "backward": backward,
}
WHOLE = {"models": models, "training": training}


def main() -> None:
    # Ops come last, because the profiler that times them slows down every later launch.
    groups = [*WHOLE, *OPS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; by default all")
    chosen = parser.parse_args().groups or groups
    if unknown := set(chosen) - set(groups):
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(groups)}")

    plan = f", planned for {dispatch.target_card()}" if dispatch.planned() else ""
    print(f"{jax.devices()[0].device_kind}{plan}, with JAX {jax.__version__}\n", flush=True)
    for name, module in WHOLE.items():
        for report in module.reports() if name in chosen else ():
            print(report, end="\n\n", flush=True)
    for name, module in OPS.items():
        if name in chosen:
            rows = list(harness.run(module.cases()))
            print(table.as_text(harness.HEADER, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
