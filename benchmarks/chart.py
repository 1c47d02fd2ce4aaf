"""The README's chart: whole encoders beside their peers, and every case of every op."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from benchmarks import results

_BARS = {
    "JAX": ("Best plain JAX", "#c4c4c4"),
    "PyTorch": ("torch.compile", "#7f7f7f"),
    "bfloat16": ("jaxkern, bfloat16", "#7fb2dc"),
    "fp8": ("jaxkern, float8", "#14589c"),
}
# The matmuls for other cards are left out, since an H100 does not choose them.
_OPS = {
    "Matmul": ("linear", "linear_shapes"),
    "Weight-only matmul": ("weight_only",),
    "Attention": ("attention", "attention_shapes"),
    "Norm": ("norm",),
    "Quantizer": ("quantize",),
    "Lookup": ("embedding",),
    "Token ops": ("tokens",),
    "Backward passes": ("backward",),
}


def _encoders(axes: Axes, times: results.Times) -> None:
    rows = {case: row for case, row in times.items() if "real" not in case}
    for i, (name, (label, colour)) in enumerate(_BARS.items()):
        shown = {place: row for place, row in enumerate(rows.values()) if name in row}
        places = np.array(list(shown)) + 0.21 * (i - 1.5)
        speeds = [row["JAX"] / row[name] for row in shown.values()]
        bars = axes.barh(places, speeds, 0.2, label=label, color=colour)
        axes.bar_label(bars, [f"{row[name]:.3g} ms" for row in shown.values()], padding=3, size=8)
    axes.set_yticks(range(len(rows)), [case.replace(", ", "\n") for case in rows])
    axes.set(title="Encoders, without padding", xlabel="Speed, as a multiple of plain JAX's")
    axes.margins(x=0.15)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)


def _ops(axes: Axes, groups: dict[str, results.Group]) -> None:
    for place, names in enumerate(_OPS.values()):
        rows = (row for name in names if name in groups for row in groups[name]["times"].values())
        speeds = np.concatenate([results.speeds(row) for row in rows])
        heights = place + np.linspace(-0.25, 0.25, len(speeds))
        axes.scatter(speeds, heights, 12, np.where(speeds < 1, "#d1491f", "#14589c"), linewidths=0)
    axes.axvline(1, color="#7f7f7f", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.set_yticks(range(len(_OPS)), list(_OPS))
    axes.set_title("Ops: a dot for each case, red where jaxkern loses")
    axes.set_xlabel("Speed, as a multiple of XLA's or cuDNN's")


def draw(groups: dict[str, results.Group], path: Path) -> None:
    style = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 11}
    with plt.rc_context(style | {"svg.fonttype": "none", "svg.hashsalt": "jaxkern"}):
        figure, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4.2), layout="constrained")
        _encoders(left, groups["models"]["times"])
        _ops(right, groups)
        for axes in (left, right):
            axes.invert_yaxis()
        figure.savefig(path, metadata={"Date": None})
