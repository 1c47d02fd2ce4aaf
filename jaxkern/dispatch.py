"""The one place that chooses between an op's kernel and its fallback."""

import contextlib
import dataclasses
import functools
import os
import re
import warnings
from typing import Any, Protocol

import jax

from jaxkern import extension

IMPLEMENTATIONS = (None, "cuda", "xla")
Capability = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Card:
    capability: Capability
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def has_float8(self) -> bool:
        return self.capability >= (8, 9)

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


def _capability(name: str, value: Any) -> Capability | None:
    if value is None:
        return None
    text = ".".join(map(str, value)) if isinstance(value, tuple) else str(value)
    if not (parts := re.fullmatch(r"(\d+)\.(\d)", text, re.ASCII)):
        raise ValueError(f'{name} must be a compute capability such as "8.6", got {value!r}')
    return int(parts[1]), int(parts[2])


_VARIABLE = "JAXKERN_PLAN_FOR"
_planned = jax.make_user_context(_capability(_VARIABLE, os.environ.get(_VARIABLE) or None))


def plan_for(capability: str | Capability | None) -> contextlib.AbstractContextManager[Any]:
    """Ops that are traced in this context choose their kernels as on another kind of card.

    An H100 can run the kernels of every other card. The environment variable `JAXKERN_PLAN_FOR`
    sets the default for a whole process.

    Args:
        capability: Such as "8.0" for an A100, or None for the local card.

    >>> with jk.plan_for("8.0"):
    ...     y = jk.linear(jnp.ones((4, 64), jnp.bfloat16), jk.quantize(jnp.eye(64), jnp.int8))
    """
    return _planned(_capability("capability", capability))


def planned() -> Capability | None:
    return _planned.value


def target_card() -> Card:
    """A lowering is not told its card, so it plans for the local one, else for Hopper."""
    card = local_card() or HOPPER
    return Card(planned() or card.capability, card.multiprocessors)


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

    def drawback(self, card: Card) -> str | None: ...


def why_fallback(op: Plannable, implementation: str | None, platform: str) -> str | None:
    """Why this call runs its reference, or None if it runs its kernel."""
    if implementation == "xla":
        return 'implementation="xla" was asked for'
    if platform != "cuda":
        return f"the program runs on {platform}, and the kernels need an NVIDIA GPU"
    card, local = target_card(), local_card()
    for each in (card, local or card):
        if each.capability < (8, 0):
            return f"the kernels need compute capability 8.0, and the card has {each}"
    if local and (card.is_hopper > local.is_hopper or card.has_float8 > local.has_float8):
        return f"the plan is for {card}, and a card of {local} cannot run all of its kernels"
    reason = _installation_problem() or op.obstacle(card)
    return reason or (None if implementation else op.drawback(card))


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
