"""Times jaxkern beside the best plain JAX, in the same run."""

import argparse

import jax

from benchmarks import (
    attention,
    attention_shapes,
    embedding,
    harness,
    linear,
    linear_shapes,
    models,
    norm,
    quantize,
    tokens,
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
}


def main() -> None:
    # Models come first, because the profiler that times ops slows down every later launch.
    groups = ["models", *OPS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; by default all")
    chosen = parser.parse_args().groups or groups
    if unknown := set(chosen) - set(groups):
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(groups)}")

    plan = f", planned for {dispatch.target_card()}" if dispatch.planned() else ""
    print(f"{jax.devices()[0].device_kind}{plan}, with JAX {jax.__version__}\n", flush=True)
    if "models" in chosen:
        for report in models.reports():
            print(report, end="\n\n", flush=True)
    for name, module in OPS.items():
        if name in chosen:
            rows = list(harness.run(module.cases()))
            print(table.as_text(harness.HEADER, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
