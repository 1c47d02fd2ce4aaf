"""What has to hold for every kernel. `make sanitize` runs the first test."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxkern import dispatch, extension, launch
from tests.kernel_calls import kernel_calls
from tests.programs import lowered_for_cuda

every_call = pytest.mark.parametrize("name", kernel_calls())


@pytest.fixture
def call(name, gpu):
    call = kernel_calls()[name]
    if call.card == "9.0" and not dispatch.local_card().is_hopper:
        pytest.skip("needs a Hopper")
    return call


@every_call
def test_it_gives_the_values_of_the_reference(call):
    got = call.defined(jax.jit(call)(call.arguments))
    with jax.default_device("cpu"):
        expected = call.defined(jax.jit(lambda x: call(x, "xla"))(call.arguments))
    for ours, theirs in zip(got, expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= call.tolerance * np.linalg.norm(theirs)


@every_call
def test_every_run_gives_the_same_bits_from_any_thread_and_at_any_address(call):
    jitted = jax.jit(call)
    copies = [jax.device_put(call.arguments) for _ in range(12)]
    first = call.defined(jitted(call.arguments))
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(jitted, copies):
            jax.tree.map(assert_array_equal, call.defined(results), first)


def launches_of(call, monkeypatch):
    """Each call of a handler, with its operands' shapes."""
    seen, bind = [], launch.Launch.bind

    def spy(self, *arrays):
        seen.append((self, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]))
        return bind(self, *arrays)

    with monkeypatch.context() as patch:
        patch.setattr(launch.Launch, "bind", spy)
        jax.clear_caches()
        lowered_for_cuda(call, call.arguments)
    return seen


def call_handler(step, buffers, **changed):
    """Calls a handler directly, on zeros."""
    operands, results = buffers[: len(step.operands)], buffers[len(step.operands) :]
    spare = jax.ShapeDtypeStruct((16,), jnp.uint8)
    target = jax.ffi.ffi_call(f"jaxkern_{step.handler}", [*results, spare])
    zeros = [np.zeros(x.shape, x.dtype) for x in operands]
    jax.block_until_ready(jax.jit(functools.partial(target, **step.attributes() | changed))(*zeros))


@pytest.mark.parametrize("name", ["linear"])
def test_a_failed_launch_is_an_exception_and_the_process_goes_on(call, monkeypatch):
    ((step, operands),) = launches_of(call, monkeypatch)
    with pytest.raises(jax.errors.JaxRuntimeError, match="the launch failed"):
        call_handler(step, [*operands, *step.shapes], cluster=np.int64(64))
    test_it_gives_the_values_of_the_reference(call)


@pytest.mark.parametrize("name", [name for name in kernel_calls() if "stack" not in name])
def test_a_handler_refuses_each_buffer_that_is_too_small(call, monkeypatch):
    for step, operands in launches_of(call, monkeypatch):
        buffers = [*operands, *step.shapes]
        for i, name in enumerate((*step.operands, *step.results)):
            if (step.handler, name) == ("sample_tokens", "out"):  # That asks for no tokens.
                continue
            empty = jax.ShapeDtypeStruct((0,) * max(buffers[i].ndim, 1), buffers[i].dtype)
            try:
                call_handler(step, [*buffers[:i], empty, *buffers[i + 1 :]])
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "jaxkern: " in str(error)
            else:
                pytest.fail(f"{step.handler} took an empty {name}")
        call_handler(step, buffers)


def test_the_calls_reach_every_handler(hopper_plan, monkeypatch):
    steps = [step for call in kernel_calls().values() for step, _ in launches_of(call, monkeypatch)]
    assert {step.handler for step in steps} | {"chain"} == set(extension.module.handlers)


def test_the_calls_reach_every_kernel(hopper):
    from jax.experimental.mosaic.gpu.profiler import Cupti

    # Those that every sanitizer checks.
    calls = [call for name, call in kernel_calls().items() if name != "stack-padded"]
    programs = [(jax.jit(call), call.arguments) for call in calls]
    _, ran = Cupti().measure(lambda: [f(x) for f, x in programs], aggregate=False)()
    missed = []
    for path in (Path(__file__).parents[1] / "ffi").rglob("*.cu*"):
        source = re.sub(
            r"__(?:launch_bounds|maxnreg)__\(.*?\)\s+(?=\w+\()", "", path.read_text(), flags=re.S
        )
        for kernel in re.findall(r"__global__ void\s+(\w+)", source):
            spaces = re.search(r"namespace (jaxkern\S*)", source)[1].split("::")
            # In a mangled name, each part follows its length.
            scope = "".join(f"{len(space)}{space}" for space in spaces)
            wanted = re.compile(rf"_ZN{scope}(\d+_GLOBAL__N_\w+)?{len(kernel)}{kernel}")
            if not any(wanted.match(name) for name, _ in ran):
                missed.append(f"{path}: {kernel}")
    assert not missed
