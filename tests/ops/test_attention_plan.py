"""Which attention kernels a call is lowered to. None of it needs a GPU."""

import re

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import dispatch
from tests.oracles import BF16
from tests.programs import handlers_in, lowered_for_cuda


def attention_calls(f, *shapes, **options):
    arguments = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)
    text = lowered_for_cuda(lambda *arrays: f(*arrays, **options), *arguments)
    return handlers_in(text), text


@pytest.mark.parametrize(
    ("batch", "length", "handlers"),
    [
        (256, 128, ["projected_attention"]),
        (1024, 32, ["projected_attention"]),
        (256, 129, ["linear", "qkv_attention"]),
        (1, 128, ["linear", "qkv_attention"]),
    ],
)
def test_the_projection_is_fused_where_it_pays(on_card, batch, length, handlers):
    on_card(dispatch.HOPPER)
    shapes = (batch, length, 768), (2304, 768)
    assert attention_calls(jk.multihead_attention, *shapes, num_heads=12)[0] == handlers


@pytest.mark.parametrize(("batch", "splits"), [(1, True), (256, False)])
def test_one_query_splits_its_keys_only_to_fill_the_card(on_card, batch, splits):
    on_card(dispatch.HOPPER)
    keys = (batch, 4096, 8, 128)
    _, text = attention_calls(jk.dot_product_attention, (batch, 1, 32, 128), keys, keys)
    assert "folds_heads = true" in text and ("key_parts = 1 " not in text) == splits


@pytest.mark.parametrize("card", [dispatch.HOPPER, dispatch.Card((8, 0), 108)])
def test_attention_needs_memory_linear_in_the_length(on_card, card):
    on_card(card)
    length = 32768

    def attend(x, bias):
        options = {"mask": bias > 0, "segment_ids": bias[0, 0].astype(int), "is_causal": True}
        return jk.dot_product_attention(x, x, x, bias, **options)

    handlers, text = attention_calls(attend, (1, length, 2, 64), (1, 1, 1, length))
    sizes = (np.prod(list(map(int, s.split("x")))) for s in re.findall(r"<([\dx]+)x[a-z]", text))
    assert handlers == ["dot_product_attention"] and max(sizes) < 1000 * length
