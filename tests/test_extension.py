"""The handlers' own checks, which the ops never trip."""

import jax
import jax.numpy as jnp
import numpy as np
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


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        ([0, 0, 2, 1, 8], [2, 4, 11, 1, 8], "must not reach beyond"),
        ([0, 0, 2, 1, -8], [2, 0, 11, 1, 8], "must not reach beyond"),
        ([0, 0, 2, 1, 8], [1, 0, 11, 0], "written only in its results"),
        ([3, 0, 2, 1, 8], [2, 0, 11, 1, 8], "must lie in the chain's buffers"),
        ([0, 0, 2, 1, 8], [2, 0, 11, 2, 8], "must describe every buffer"),
    ],
)
def test_a_chain_keeps_its_steps_within_its_buffers(gpu, x, out, message):
    step = {
        "handler": "dequantize",
        "backwards": False,
        "operands": "x,x_scale,",
        "results": "out,",
    }

    def call(x, out):
        return jax.ffi.ffi_call("jaxkern_chain", jax.ShapeDtypeStruct((8,), jnp.float32))(
            jnp.ones(8, jnp.int8),
            jnp.float32(3),
            operands="a,b,",
            results="c,",
            steps=np.int64(1),
            step0=step,
            buffers=np.array([*x, 1, 0, 11, 0, *out], np.int64),
        )

    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call(x, out))
    assert (call([0, 0, 2, 1, 8], [2, 0, 11, 1, 8]) == 3).all()
