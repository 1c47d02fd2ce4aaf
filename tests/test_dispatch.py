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


def lowered_for_cuda(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def on_card(monkeypatch, kernels):
    def choose(card):
        monkeypatch.setattr(dispatch, "local_card", lambda: card)
        monkeypatch.setattr(extension.module, "driver_version", lambda: 13000)
        dispatch._installation_problem.cache_clear()

    with jk.plan_for(None):
        yield choose
    dispatch._installation_problem.cache_clear()


@pytest.mark.parametrize("name", NAMES)
def test_each_op_lowers_to_its_custom_call_and_moves_no_data(on_card, name):
    on_card(dispatch.HOPPER)
    example = examples()[name]
    text = lowered_for_cuda(example, example.batched, example.shared)
    assert re.findall(r"custom_call @jaxkern_(\w+)", text) == example.handlers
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
    calls = re.findall(
        r"custom_call @jaxkern_(\w+).*", text := lowered_for_cuda(f, x, weight, shaped(BF16, 768))
    )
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


def attention_calls(f, *shapes, **options):
    arguments = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)
    text = lowered_for_cuda(lambda *arrays: f(*arrays, **options), *arguments)
    return re.findall(r"custom_call @jaxkern_(\w+)", text), text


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


def test_importing_and_tracing_start_no_backend():
    # This setting is refused once a backend has started.
    program = """
import jax, jaxkern
x, gamma = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 8), (8,)])
jax.eval_shape(jaxkern.linear_skip_layer_norm, x, x, x, gamma)
jax.config.update("jax_num_cpu_devices", 3)
print("set")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set\n"


def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path):
    program = """
import hashlib, jax, jaxkern, numpy
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
block = jaxkern.Block.init(jax.random.key(0), 64, 2, 128).quantize("int8")
arguments = [block] * 2, numpy.ones((4, 128, 64), "float32"), numpy.arange(4)
f = jax.jit(lambda blocks, x, lengths: jaxkern.transformer_stack(blocks, x, lengths=lengths))
events.clear()
f(*arguments).block_until_ready()
for_cuda = f.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
print(events.count("/jax/compilation_cache/cache_hits"), hashlib.sha256(for_cuda.encode()).digest())
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | cache | {"PYTHONHASHSEED": seed}
        ).split(maxsplit=1)
        for seed in "12"
    )
    assert (first[0], second[0]) == (b"0", b"1")
    assert first[1] == second[1]


def test_a_program_of_kernels_can_be_exported(hopper_plan):
    block = jk.Block.init(jax.random.key(0), 64, 2, 128).quantize("fp8")
    stack = jax.jit(lambda x: jk.transformer_stack([block] * 2, x))
    export = jax.export.export(stack, platforms=["cuda"], disabled_checks=jk.export_checks())
    assert "jaxkern_chain" in export(jax.ShapeDtypeStruct((2, 16, 64), BF16)).mlir_module()
