"""Tables for a terminal and for Jupyter."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[object]]


def as_text(header: Sequence[str], rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(header: Sequence[str], rows: Rows) -> str:
    def line(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(c))}</{tag}>" for c in row) + "</tr>"

    return "<table>" + line("th", header) + "".join(line("td", row) for row in rows) + "</table>"


class Tabular:
    """The base of a result that shows as a table."""

    header: Sequence[str]

    def rows(self) -> Rows:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self.header, self.rows())

    def _repr_html_(self) -> str:
        return as_html(self.header, self.rows())
