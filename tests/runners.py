"""Calls an op with one implementation, or where there is no GPU lowers it and skips."""

import functools

import pytest

from jaxkern import dispatch
from tests.programs import lowered_for_cuda


def runner(request, implementation):
    """ "portable" is "cuda", as planned for a card other than Hopper."""
    if implementation == "portable":
        request.getfixturevalue("portable")
        implementation = "cuda"
    if implementation == "cuda":
        request.getfixturevalue("kernels")

    def call(f, *args, **kwargs):
        bound = functools.partial(f, *args, **kwargs, implementation=implementation)
        if implementation == "xla":
            return bound()
        if dispatch.local_card() is None:
            lowered_for_cuda(bound)
            pytest.skip("lowered for CUDA; running it needs an NVIDIA GPU")
        try:
            return bound()
        except ValueError as error:
            if not dispatch.target_card().has_float8 and "float8 matmul needs" in str(error):
                pytest.skip(str(error))
            raise

    return call


@pytest.fixture(name="run", params=["xla", "cuda", "portable"])
def run_on_portable_too(request):
    """A module that imports this gets it as its `run`."""
    return runner(request, request.param)
