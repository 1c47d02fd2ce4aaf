"""The `mma.sync` matmuls, as planned for an L4 or an RTX 4090."""

from collections.abc import Iterator
from typing import Any

import jaxkern as jk
from benchmarks.harness import Case
from benchmarks.linear import linear, with_norm


def _planned(case: Case) -> Case:
    def op(*args: Any, **options: Any) -> Any:
        with jk.plan_for("8.9"):
            return case.op(*args, **options)

    return case._replace(op=op)


def cases() -> Iterator[Case]:
    for shape in ((32768, 768, 2304), (8192, 8192, 8192), (1000, 1024, 4096), (128, 768, 2304)):
        for kind in ("int8", "float8"):
            yield _planned(linear(kind, *shape))
    yield _planned(with_norm("int8", 32768, 3072, 768))
