import os

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from hypothesis import HealthCheck, settings

from jaxkern import dispatch, extension, layout
from tests.runners import runner

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "float32")

# Every example compiles a program.
UNHURRIED = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", UNHURRIED, max_examples=12, derandomize=True)
settings.register_profile("thorough", UNHURRIED, max_examples=300, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--require-kernels", action="store_true", help="fail unless the CUDA extension loads"
    )


def pytest_configure(config):
    if config.getoption("--require-kernels") and extension.module is None:
        raise pytest.UsageError(extension.absence)


@pytest.fixture(autouse=True)
def packs_as_on_one_device(monkeypatch):
    """The further CPU devices are only for the tests of sharding, which can undo this."""
    monkeypatch.setattr(layout, "_unseen_shards", lambda: 1)


@pytest.fixture
def kernels():
    """For tests that need the extension, but no GPU."""
    if extension.module is None:
        pytest.skip(extension.absence)


@pytest.fixture
def gpu(kernels):
    if dispatch.local_card() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def hopper(gpu):
    """For tests that choose one of its tilings."""
    if not dispatch.local_card() == dispatch.target_card() == dispatch.HOPPER:
        pytest.skip("needs a Hopper with all of its multiprocessors")


@pytest.fixture
def hopper_plan(kernels):
    """For tests of what is lowered for Hopper. They need no GPU."""
    if not (dispatch.local_card() or dispatch.HOPPER).is_hopper:
        pytest.skip("this card cannot run a plan for Hopper")
    with dispatch.plan_for("9.0"):
        yield


@pytest.fixture
def portable():
    with dispatch.plan_for("8.9" if dispatch.target_card().is_hopper else dispatch.planned()):
        yield


@pytest.fixture(params=["xla", "cuda"])
def run(request):
    """`run(f, *args, **kwargs)` calls `f` with each implementation in turn.

    Without a GPU, the first "cuda" call is lowered to its kernels and the test is then skipped.
    """
    return runner(request, request.param)


@pytest.fixture
def on_card(monkeypatch, kernels):
    def choose(card):
        monkeypatch.setattr(dispatch, "local_card", lambda: card)
        monkeypatch.setattr(extension.module, "driver_version", lambda: 13000)
        dispatch._installation_problem.cache_clear()

    with dispatch.plan_for(None):
        yield choose
    dispatch._installation_problem.cache_clear()
