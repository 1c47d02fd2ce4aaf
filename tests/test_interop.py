import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern.interop import deinterleave, from_deepspeed, interleave, to_deepspeed
from tests.oracles import FP8, INT4, INT8, exact, grouped, in_groups, normal, recorded, stored


def test_the_first_int4_code_takes_the_high_half():
    codes, params = to_deepspeed(jk.QArray(np.array([1, -2], INT4), 0.5))
    assert codes.dtype == np.int8
    assert_array_equal(codes, [[0x1E]])
    assert_array_equal(params, [[0.5]])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("grid", ["sym", "asym"])
def test_deepspeeds_data_comes_back_unchanged(bits, grid):
    codes, params = (
        recorded()[f"quant_64.int{bits}_{grid}.{part}"] for part in ("codes", "params")
    )
    for given in (codes, codes.reshape(-1), codes.view(np.uint8)):
        q = from_deepspeed(given, params, bits=bits)
        assert q.shape == (32, 64)
        assert_array_equal(to_deepspeed(q)[0], codes)
        assert_array_equal(to_deepspeed(q)[1], params)


@pytest.mark.parametrize(("grid", "bits"), [("int4-asymmetric", 4), ("int8", 8)])
def test_groups_become_rows(grid, bits):
    q = in_groups(normal("x", 2, 3, 48), grouped(grid, 16))
    back = jax.jit(lambda q: from_deepspeed(*to_deepspeed(q), bits=bits))(q)
    assert back.shape == (18, 16)
    assert_array_equal(exact(back.reshape(q.shape)), exact(q))


def test_interleave():
    q = stored(normal("x", 2, 5, 96), "int8-static")
    slabs = interleave(q)
    assert slabs.shape == (2, 3, 5, 32)
    assert_array_equal(exact(slabs)[1, 2, 4], exact(q)[1, 4, 64:])
    assert_array_equal(exact(deinterleave(slabs)), exact(q))
    assert_array_equal(interleave(np.asarray(q.qvalue)), slabs.qvalue)


CODES, PARAMS = np.ones((4, 6), INT8), np.ones((4, 1), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_deepspeed(CODES), "q must be a QArray"),
        (lambda: to_deepspeed(jk.QArray(CODES.astype(FP8), 1)), "q must be int8 or int4"),
        (lambda: to_deepspeed(jk.QArray(CODES, 1, group_size=4)), "q must have groups that divide"),
        (lambda: to_deepspeed(jk.QArray(CODES.astype(INT4), 1, group_size=3)), "q must .* even"),
        (lambda: from_deepspeed(CODES, PARAMS, bits=2), "bits must"),
        (lambda: from_deepspeed(CODES.astype(int), PARAMS, bits=8), "codes must be int8"),
        (lambda: from_deepspeed(CODES, np.ones((4, 3)), bits=8), "params must"),
        (lambda: from_deepspeed(CODES, np.ones((5, 1)), bits=8), r"codes must be \[5, bytes\]"),
        (lambda: interleave(CODES), "x must be .* multiple of 32"),
        (lambda: interleave(stored(normal("x", 4, 32), "int8")), "x must have one static scale"),
        (lambda: deinterleave(CODES), r"x must be \[width / 32"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
