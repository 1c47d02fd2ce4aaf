"""The handlers' own checks, which the ops never trip."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.extension import custom_call
from jaxkern.results import Result, ResultFormat
from tests.oracles import BF16, F32


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({}, "x is a missing operand"),
        ({"x": ((4, 16), BF16)}, "out has 32 elements, but needs 64"),
        ({"x": ((4, 8), jnp.int8)}, "x_scale is a missing operand"),
        ({"x": ((4, 8), jnp.int32)}, "x must hold floats or codes"),
        ({"x": ((4, 8), jnp.int8), "x_scale": ((4,), BF16)}, "x_scale must be float32"),
        ({"x": ((4, 8), jnp.int8), "x_scale": ((3,), F32)}, "x_scale has 3 elements"),
    ],
)
def test_wrong_buffers_are_an_error_and_the_process_goes_on(gpu, operands, message):
    arrays = {name: jnp.ones(*spec) for name, spec in operands.items()}
    results = {"out": Result((4, 8), ResultFormat(jnp.dtype(F32)))}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(custom_call("dequantize", arrays, results))
    q = jk.QArray(jnp.ones(8, jnp.int8), 2)
    assert_array_equal(jk.dequantize(q, implementation="cuda"), [2] * 8)
