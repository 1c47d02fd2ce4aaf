"""Measured times: their file, and their tables."""

import json
from pathlib import Path
from typing import TypedDict

PATH = Path(__file__).with_name("results.json")
PEERS = ("JAX", "PyTorch")
Times = dict[str, dict[str, float]]  # By case, and then by peer or by variant of ours.


class Group(TypedDict):
    device: str
    jax: str
    unit: str
    times: Times


def load() -> dict[str, Group]:
    return json.loads(PATH.read_text("utf-8"))


def save(name: str, group: Group) -> None:
    """The other groups stay as they are."""
    PATH.write_text(json.dumps(load() | {name: group}, indent=1) + "\n", "utf-8")


def speeds(row: dict[str, float]) -> list[float]:
    """Of each of our variants, against the fastest peer."""
    theirs = min(time for name, time in row.items() if name in PEERS)
    return [theirs / time for name, time in row.items() if name not in PEERS]


def _digits(time: float | None) -> str:
    return "" if time is None else f"{time:,.{2 if time < 10 else 1 if time < 1000 else 0}f}"


def tabulate(group: Group) -> tuple[list[str], list[list[str]]]:
    """A header and rows. The last column is the range of our speeds."""
    names = dict.fromkeys(name for row in group["times"].values() for name in row)
    columns = sorted(names, key=lambda name: name not in PEERS)
    rows = []
    for case, row in group["times"].items():
        ends = dict.fromkeys(f"{end(speeds(row)):.2f}" for end in (min, max))
        rows.append([case, *(_digits(row.get(name)) for name in columns), " to ".join(ends)])
    return [f"Case, {group['unit']}", *columns, "Speed"], rows
