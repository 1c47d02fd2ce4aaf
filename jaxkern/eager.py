"""Makes an eager call nearly as quick as a call of a jitted function.

Checking an op's arguments takes the host ten times as long as starting its program. Under `jit`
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

with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())

_DATA = object()  # In the place of an argument of the jitted function.
_WIDE = frozenset(map(np.dtype, ("uint32", "int64", "uint64")))


def _fits(value: Any) -> bool:
    """`jit` would wrap an integer that int32 cannot hold, or hide it from a check."""
    if type(value) is int:
        return abs(value) <= checks.INT32.max
    if value.dtype not in _WIDE:
        return True
    is_on_host = not isinstance(value, jax.Array)
    return is_on_host and np.abs(value, dtype=float).max(initial=0) <= checks.INT32.max


def _test_for(hint: Any, value: Any) -> Callable[[Any], bool] | None:
    """For arguments of this one's type: whether `jit` can trace one, or None if they are static."""
    if dataclasses.is_dataclass(value) or (hint is jax.Array and isinstance(value, jax.Array)):
        return lambda _: True
    if isinstance(value, list | tuple) and any(
        map(dataclasses.is_dataclass, typing.get_args(hint))
    ):
        return lambda values: all(map(dataclasses.is_dataclass, values))
    if value is None or jax.Array not in (hint, *typing.get_args(hint)):
        return None
    is_known = type(value) is int or isinstance(value, jax.Array | np.ndarray | np.generic)
    return _fits if is_known else lambda _: False


def jitted_when_eager[**P, R](f: Callable[P, R]) -> Callable[P, R]:
    """Outside any transformation, runs `f` under `jit`.

    Our pytrees are traced, and so are arguments whose type hint names `jax.Array`. All others are
    static.
    """
    hints = typing.get_type_hints(f)
    positional = f.__code__.co_varnames[: f.__code__.co_argcount]
    tests: dict[tuple[str, type], Any] = {}

    @functools.lru_cache(maxsize=1024, typed=True)
    def compiled(**arguments: Any) -> Callable[..., R]:
        names = [name for name, value in arguments.items() if value is _DATA]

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
                is_traceable = tests[name, type(value)]
            except KeyError:
                is_traceable = tests[name, type(value)] = _test_for(hints.get(name), value)
            if is_traceable:
                if not is_traceable(value):
                    return f(*args, **kwargs)
                data.append(value)
                arguments[name] = _DATA
        try:
            return compiled(**arguments)(*data)
        except (TypeError, OverflowError):
            pass  # `f` may take what `jit` cannot, such as a list for an option, or else says why.
        return f(*args, **kwargs)

    return public
