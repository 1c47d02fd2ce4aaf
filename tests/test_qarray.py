import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests.oracles import INT8, exact, normal


def test_a_static_scale_is_stored_at_full_rank_and_broadcasts_for_vmap():
    q = jk.QArray(np.ones((3, 4, 8), np.int8), 0.5)
    assert (q.scale.shape, q.scale.dtype) == ((1, 1, 1), jnp.float32)
    assert q.broadcast().scale.shape == (3, 4, 1)
    assert_array_equal(jax.vmap(jk.dequantize)(q.broadcast()), np.full((3, 4, 8), 0.5))


@pytest.mark.parametrize("shape", [(6, 20), (2, 3, 4, 5), (-1,), (2, 60), (15, 8), (1, 6, 1, 20)])
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.1}, {"group_size": 5, "symmetric": False}, {"group_size": 8}]
)
def test_reshape_keeps_every_value(shape, options):
    q = jk.quantize(normal("x", 2, 3, 20), jk.Format(INT8, **options))
    assert_array_equal(exact(q.reshape(shape)), exact(q).reshape(shape))


def test_reshaping_rows_keeps_a_scale_for_each():
    q = jk.quantize(normal("x", 2, 3, 20), INT8).reshape(6, 20)
    assert (q.scale.shape, q.group_size) == ((6, 1), None)


def test_nbytes_and_repr():
    q = jk.quantize(normal("x", 4, 64), jk.Format(jnp.int4, group_size=32, symmetric=False))
    assert (q.shape, q.ndim, q.nbytes) == ((4, 64), 2, 128 + 2 * 8 * 4)
    assert repr(q) == "QArray(int4[4, 64], scale=[4, 2], asymmetric, group_size=32)"
    assert "None" in repr(jax.tree.map(lambda _: None, q))
