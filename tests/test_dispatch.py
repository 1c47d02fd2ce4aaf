"""The choice between kernel and fallback, and what each op lowers to. None of it needs a GPU."""

import os
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk
from jaxkern import dispatch, extension
from tests.examples import NAMES, examples
from tests.oracles import BF16, FP8, INT8
from tests.programs import handlers_in, lowered_for_cuda


@pytest.mark.parametrize("name", NAMES)
def test_each_op_lowers_to_its_custom_call_and_moves_no_data(on_card, name):
    on_card(dispatch.HOPPER)
    example = examples()[name]
    text = lowered_for_cuda(example, example.batched, example.shared)
    assert handlers_in(text) == example.handlers
    assert set(re.findall(r"= stablehlo\.(\w+)", text)) <= {"custom_call", "reshape"}
    steps = jk.explain(example, example.batched, example.shared, platform="cuda")
    assert [step.implementation for step in steps] == ["cuda"]


@pytest.mark.parametrize("name", NAMES)
def test_xla_never_lowers_to_a_kernel(name):
    example = examples()[name]
    text = lowered_for_cuda(lambda *args: example(*args, "xla"), example.batched, example.shared)
    assert "@jaxkern" not in re.findall(r"custom_call (@[a-z]+)", text)


X = np.ones((2, 4, 2, 32), BF16)
UNSUPPORTED = {
    "weight is int4": lambda **kw: jk.linear(
        X.astype(np.float32), jk.QArray(np.ones((8, 32), jnp.int4), 1), **kw
    ),
    "x is asymmetric": lambda **kw: jk.linear(jk.QArray(X.astype(INT8), 1, 1), X[0, 0], **kw),
    "num_tokens is 600000": lambda **kw: jk.sort_tokens([1, 0], 600_000, **kw),
    "whole bytes": lambda **kw: jk.gather_tokens(np.ones(4, jnp.int4), [1], **kw),
    "same 16-bit or 8-bit dtype": lambda **kw: jk.linear(X, np.ones((8, 32), np.float32), **kw),
    "head_dim is 288": lambda **kw: jk.dot_product_attention(*[np.tile(X, 9)] * 3, **kw),
}


@pytest.mark.parametrize(("reason", "f"), UNSUPPORTED.items())
def test_lowering_explain_and_the_error_agree(on_card, reason, f):
    on_card(dispatch.HOPPER)
    (step,) = jk.explain(f, platform="cuda")
    assert step.implementation == "xla" and reason in step.reason
    assert "custom_call @jaxkern" not in lowered_for_cuda(f)
    with pytest.raises(ValueError, match=re.escape(step.reason)):
        lowered_for_cuda(lambda: f(implementation="cuda"))


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize(
    ("capability", "codes", "expected"),
    [
        ((7, 5), "int8", ["xla"]),
        ((8, 0), "int8", ["cuda"]),
        ((8, 6), "fp8", ["xla", "cuda"]),
        ((8, 9), "fp8", ["cuda"]),
        ((8, 9), "bf16", ["xla", "cuda"]),
        ((10, 0), "int8", ["cuda"]),
        ((12, 0), "fp8", ["cuda"]),
    ],
)
def test_other_cards(on_card, is_planned, capability, codes, expected):
    on_card(dispatch.HOPPER if is_planned else dispatch.Card(capability, 100))
    example = examples(codes=codes)["multihead_attention"]
    with jk.plan_for(capability if is_planned else None):
        steps = jk.explain(example, example.batched, example.shared, platform="cuda")
    assert [step.implementation for step in steps] == expected


def shaped(dtype, *shape):
    codes = jax.ShapeDtypeStruct(shape, dtype)
    return codes if dtype == BF16 else jax.eval_shape(lambda codes: jk.QArray(codes, 1), codes)


def ones(*shape, dtype=BF16):
    return jnp.ones(shape, dtype)


def in_groups_of(size):
    return jk.QArray(ones(4, 768, dtype=INT8), ones(4, 768 // size, dtype="float32"), None, size)


# Each call has a size at which XLA is faster, and then one at which the kernel is.
CHOICES = {
    "odd norm": (lambda n, **kw: jk.layer_norm(ones(4096, n), ones(n), **kw), 1001, 1000),
    "wide norm": (lambda n, **kw: jk.layer_norm(ones(n, 16384), ones(16384), **kw), 1, 4096),
    "skip": (lambda n, **kw: jk.skip_layer_norm(*[ones(n, 1001)] * 2, ones(1001), **kw), 4, 4096),
    "wide skip": (
        lambda n, **kw: jk.skip_layer_norm(*[ones(256, n)] * 2, ones(n), **kw),
        14788,
        14784,
    ),
    "wide scales": (
        lambda n, **kw: jk.layer_norm(ones(2, n), ones(n), out_format=INT8, **kw),
        10097,
        1001,
    ),
    "scales": (
        lambda f, **kw: jk.layer_norm(ones(4, 33), ones(33), out_format=f, **kw),
        BF16,
        INT8,
    ),
    "lengths": (lambda n, **kw: jk.layer_norm(ones(4, 33), ones(33), lengths=n, **kw), None, 2),
    "groups": (lambda n, **kw: jk.dequantize(in_groups_of(n), **kw), 3, 8),
    "lookup": (lambda n, **kw: jk.embedding_lookup(ones(9, n), [1], **kw), 17, 1001),
    "long mask": (lambda n, **kw: jk.pack_tokens(ones(2, n, dtype=bool), **kw), 2**16, 4096),
    "many masks": (lambda n, **kw: jk.pack_tokens(ones(n, 2, dtype=bool), **kw), 2**20, 4096),
    "sort": (lambda n, **kw: jk.sort_tokens(ones(4096, n, dtype=int), 9, **kw), 2, 3),
    "sample": (lambda n, **kw: jk.sample_tokens(jax.random.key(0), 4096, n, 1, **kw), 2, 3),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_slower_kernel_runs_only_if_asked_for(on_card, name):
    on_card(dispatch.HOPPER)
    f, slower, faster = CHOICES[name]

    def chosen(size, implementation=None):
        (step,) = jk.explain(lambda: f(size, implementation=implementation), platform="cuda")
        return step.implementation

    assert [chosen(slower), chosen(slower, "cuda"), chosen(faster)] == ["xla", "cuda", "cuda"]


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("dtypes", [(INT8, INT8), (FP8, FP8), (BF16, BF16), (BF16, jnp.int4)])
def test_another_card_gets_no_kernel_of_hoppers(on_card, batch, dtypes):
    on_card(dispatch.Card((12, 0), 170))

    def f(x, weight, gamma):
        return (
            jk.multihead_attention(x, weight, num_heads=4, implementation="cuda"),
            jk.linear_skip_layer_norm(x, weight, None, gamma, implementation="cuda"),
        )

    x, weight = shaped(dtypes[0], batch, 128, 768), shaped(dtypes[1], 768, 768)
    text = lowered_for_cuda(f, x, weight, shaped(BF16, 768))
    calls = handlers_in(text)
    assert "qkv_attention" in calls and "skip_layer_norm" in calls and "hopper = true" not in text


def test_the_plan_holds_from_tracing_and_is_part_of_the_cache_key(on_card):
    on_card(dispatch.HOPPER)
    f, x = jax.jit(jk.linear), shaped(INT8, 4096, 4096)
    usual = f.trace(x, x)
    with jk.plan_for("8.0"):
        planned = f.trace(x, x)
        assert "hopper = true" in usual.lower(lowering_platforms=("cuda",)).as_text()
    assert "hopper = false" in planned.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("capability", ["8.9", "9.0"])
def test_a_plan_that_the_card_cannot_run_falls_back(on_card, capability):
    on_card(dispatch.Card((8, 6), 84))
    with jk.plan_for(capability):
        (step,) = jk.explain(jk.linear, *[shaped(FP8, 64, 64)] * 2, platform="cuda")
    assert step.implementation == "xla" and "cannot run" in step.reason


@pytest.mark.parametrize("wrong", ["A100", "80", 8, (8,), "8.0 "])
def test_a_plan_needs_a_capability(wrong):
    with pytest.raises(ValueError, match="capability must be a compute capability"):
        jk.plan_for(wrong)


@pytest.mark.parametrize(("value", "said"), [("8.6", "(8, 6)"), ("sm_86", "JAXKERN_PLAN_FOR must")])
def test_the_environment_sets_the_default_plan(value, said):
    program = "import jaxkern; print(jaxkern.dispatch.planned())"
    environment = os.environ | {"JAXKERN_PLAN_FOR": value}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert said in done.stdout + done.stderr


def test_a_gpu_without_kernels_warns_once(on_card, monkeypatch):
    on_card(dispatch.HOPPER)
    monkeypatch.setattr(extension, "module", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (17, 19):
            lowered_for_cuda(lambda x: jk.quantize(x, INT8), jnp.ones(width))
    (warning,) = caught
    assert "JAXKERN_CUDA=ON" in str(warning.message)


def test_inputs_on_the_cpu_take_the_fallback():
    x = jax.device_put(np.full((1, 8), 127, np.float32), jax.devices("cpu")[0])
    assert_array_equal(jk.quantize(x, INT8).qvalue, x)
    (step,) = jk.explain(jk.quantize, x, INT8)
    assert (step.op, step.implementation) == ("quantize", "xla") and "cpu" in step.reason
    with pytest.raises(ValueError, match="NVIDIA GPU"):
        jk.quantize(x, INT8, implementation="cuda")


def test_explain_looks_inside_control_flow_and_shows_a_table():
    def f(x):
        return jax.lax.map(
            jax.jit(lambda row: jk.fake_quantize(row, INT8, implementation="xla")), x
        )

    steps = jk.explain(f, jnp.ones((2, 8)))
    assert [step.op for step in steps] == ["fake_quantize"]
    assert repr(steps).splitlines()[1].split()[:3] == ["fake_quantize", "1", "xla"]
    assert "<td>fake_quantize</td>" in steps._repr_html_()
