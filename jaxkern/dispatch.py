"""The one place that chooses between an op's kernel and its fallback."""

import dataclasses
import functools
import warnings
from typing import Any, Protocol

import jax

from jaxkern import extension

IMPLEMENTATIONS = (None, "cuda", "xla")


@dataclasses.dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    multiprocessors: int

    def __str__(self) -> str:
        return "compute capability {}.{}".format(*self.capability)


HOPPER = Card((9, 0), 132)


@functools.cache
def local_card() -> Card | None:
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Card((major, minor), device.core_count)


def target_card() -> Card:
    """A lowering is not told its card, so it plans for the local one, else for Hopper."""
    return local_card() or HOPPER


def platform_of(tree: Any) -> str:
    """Where `jit` would run: with the arrays that were put on a device, else the default."""
    leaves = jax.tree.leaves(tree)
    arrays = (x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    placed = next((next(iter(x.devices())) for x in arrays if x.committed), None)
    device = placed or jax.default_device.value or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    return "cuda" if platform == "gpu" and local_card() else platform


class Plannable(Protocol):
    def obstacle(self, card: Card) -> str | None: ...


def why_fallback(
    op: Plannable, implementation: str | None, platform: str, card: Card | None = None
) -> str | None:
    """Why this call runs its reference, or None if it runs its kernel."""
    if implementation == "xla":
        return 'implementation="xla" was asked for'
    if platform != "cuda":
        return f"the program runs on {platform}, and the kernels need an NVIDIA GPU"
    card = card or target_card()
    if card.capability < (8, 0):
        return f"the kernels need compute capability 8.0, and the card has {card}"
    return _installation_problem() or op.obstacle(card)


@functools.cache
def _installation_problem() -> str | None:
    """Cached, so that it warns once."""
    on_gpu = local_card() is not None
    if extension.module is None:
        problem = f"{extension.absence}; build them with: {extension.BUILD_COMMAND}"
    elif on_gpu and extension.module.driver_version() < 13000:
        problem = "the kernels need an NVIDIA driver for CUDA 13 (release 580 or later)"
    else:
        return None
    if on_gpu:
        warnings.warn(f"jaxkern is running its slower fallbacks: {problem}", stacklevel=2)
    return problem
