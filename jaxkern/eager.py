"""Makes an eager call nearly as quick as a call of a jitted function.

Checking an op's arguments takes the host several times as long as starting its program. Under `jit`
that happens once for each set of shapes and options.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jaxkern import checks
from jaxkern.formats import Format
from jaxkern.pytree import unchecked_replace

with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())

_TRACED = object()  # In the place of an argument of the jitted function.
_REFUSED = object()  # In that of one whose meaning `jit` could change.
_WIDE = frozenset(filter(checks.exceeds_int32, map(np.dtype, np.typecodes["AllInteger"])))


def _on_device(array: jax.Array) -> Any:
    """`jit` would hide an integer that int32 cannot hold from a check."""
    return _REFUSED if array.dtype in _WIDE else array


def _on_host(value: Any) -> Any:
    """`jit` would wrap such an integer. It also reads in place, after the caller has moved on."""
    copy = np.array(value)
    is_wide = copy.dtype in _WIDE and np.abs(copy, dtype=float).max(initial=0) > checks.INT32.max
    return _REFUSED if is_wide else copy


@functools.lru_cache(maxsize=256)
def _transferred(scale: float, default_device: Any) -> jax.Array:
    """`default_device` is there for the cache."""
    return jax.device_put(np.float32(scale))


def _format(fmt: Format) -> Any:
    """A number stays on the device, since sending it to a GPU takes longer than the whole call."""
    fields = (fmt.scale, fmt.premultiply)
    if not all(x is None or isinstance(x, (float, np.floating, jax.Array)) for x in fields):
        return _REFUSED
    if not isinstance(fmt.scale, (float, np.floating)):
        return fmt
    if not jax.sharding.get_abstract_mesh().empty or jax.transfer_guard_device_to_device.value:
        return fmt  # The call may run on other devices than the default one.
    scale = _transferred(fmt.scale, jax.default_device.value)
    return fmt if scale.is_deleted() else unchecked_replace(fmt, scale=scale)


def _preparer(hint: Any, value: Any) -> Callable[[Any], Any] | None:
    """For arguments of this one's type: what gives `jit` their data, or None if they are static."""
    kinds = (hint, *typing.get_args(hint))
    if isinstance(value, Format):
        return _format
    if dataclasses.is_dataclass(value) or (hint is jax.Array and isinstance(value, jax.Array)):
        return lambda value: value
    if isinstance(value, list | tuple) and any(map(dataclasses.is_dataclass, kinds)):
        return lambda values: values if all(map(dataclasses.is_dataclass, values)) else _REFUSED
    if value is None or jax.Array not in kinds:
        return None
    if isinstance(value, jax.Array):
        return _on_device
    return _on_host if isinstance(value, int | np.ndarray | np.generic) else lambda _: _REFUSED


def jitted_when_eager[**P, R](f: Callable[P, R]) -> Callable[P, R]:
    """Outside any transformation, runs `f` under `jit`.

    Our pytrees are traced, and so are arguments whose type hint names `jax.Array`. All others are
    static.
    """
    hints = typing.get_type_hints(f)
    positional = f.__code__.co_varnames[: f.__code__.co_argcount]
    preparers: dict[tuple[str, type], Any] = {}

    @functools.lru_cache(maxsize=1024, typed=True)
    def compiled(**arguments: Any) -> Callable[..., R]:
        names = [name for name, value in arguments.items() if value is _TRACED]

        def call(*data: Any) -> R:
            return typing.cast(Any, f)(**arguments | dict(zip(names, data, strict=True)))

        call.__name__ = f.__name__
        return jax.jit(call)

    @functools.wraps(f)
    def public(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments, data = dict(zip(positional, args), **kwargs), []  # noqa: B905
        if find_top_trace(()) is not _NO_TRANSFORMATION or len(arguments) < len(args) + len(kwargs):
            return f(*args, **kwargs)
        for name, value in arguments.items():
            try:
                prepare = preparers[name, type(value)]
            except KeyError:
                prepare = preparers[name, type(value)] = _preparer(hints.get(name), value)
            if prepare:
                data.append(prepare(value))
                arguments[name] = _TRACED
                if data[-1] is _REFUSED:
                    return f(*args, **kwargs)
            elif type(value) is tuple and any(type(entry) is not int for entry in value):
                return f(*args, **kwargs)  # The cache would take (2.0,) for (2,).
        try:
            return compiled(**arguments)(*data)
        except (TypeError, OverflowError):
            pass  # `f` may take what `jit` cannot, such as a list for an option, or else says why.
        return f(*args, **kwargs)

    return public
