"""Rewrites the tables of docs/benchmarks.md and the README's chart, from results.json."""

import re
from pathlib import Path

from benchmarks import results

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_name("speed.svg")
_BLOCK = re.compile(r"^(<!-- (\w+) -->\n)((?:.+\n)*)", re.M)  # It ends at an empty line.


def _markdown(group: results.Group) -> str:
    """A case in which one of ours loses has its speed in bold."""
    header, rows = results.tabulate(group)
    for row, times in zip(rows, group["times"].values(), strict=True):
        row[0] = re.sub(r"(?<=\d)x(?=\d)", "×", row[0]).replace("->", "→")  # noqa: RUF001
        row[-1] = f"**{row[-1]}**" if round(min(results.speeds(times)), 2) < 1 else row[-1]
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def with_tables(page: str, groups: dict[str, results.Group]) -> str:
    """Replaces what follows `<!-- setting -->`, and each `<!-- name -->` of a saved group."""
    settings = sorted({f"{group['device']} with JAX {group['jax']}" for group in groups.values()})
    blocks = {name: _markdown(group) for name, group in groups.items()}
    blocks["setting"] = f"The tables of speed are from one {', or one '.join(settings)}.\n"
    return _BLOCK.sub(lambda found: found[1] + blocks.get(found[2], found[3]), page)


def main() -> None:
    from benchmarks import chart  # It needs Matplotlib, which the tables do not.

    groups = results.load()
    PAGE.write_text(with_tables(PAGE.read_text("utf-8"), groups), "utf-8")
    chart.draw(groups, CHART)


if __name__ == "__main__":
    main()
