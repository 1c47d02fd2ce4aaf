"""What a function is lowered and compiled to."""

import re

import jax
import pytest
from jax.sharding import AxisType

MOVES = "all-gather|all-to-all|collective-permute"  # Between devices, apart from sums.
every_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def lowered_for_cuda(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def handlers_in(text):
    return re.findall(r"custom_call @jaxkern_(\w+)", text)
