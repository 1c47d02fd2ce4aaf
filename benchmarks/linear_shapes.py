"""Square 8-bit matmuls from one row to many, alone and with the norm."""

import itertools
from collections.abc import Iterator

from benchmarks.harness import Case
from benchmarks.linear import linear, with_norm


def cases() -> Iterator[Case]:
    for width, rows in itertools.product((384, 1024, 4096), (1, 128, 1000, 100_000)):
        for case, kind in itertools.product((linear, with_norm), ("float8", "int8")):
            yield case(kind, rows, width, width)
