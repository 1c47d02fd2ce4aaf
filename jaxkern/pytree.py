"""Frozen dataclasses that are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """A field that is part of the tree's structure instead of a leaf."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


def unchecked[T](cls: type[T], **fields: Any) -> T:
    """An instance made without `__post_init__`, whose leaves need not be arrays."""
    instance = object.__new__(cls)
    instance.__dict__.update(fields)
    return instance


def unchecked_replace[T](tree: T, **changes: Any) -> T:
    return unchecked(type(tree), **vars(tree) | changes)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def node[T](cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass and a pytree.

    JAX rebuilds trees around placeholders, so only a user's own call runs `__post_init__`.
    """
    cls = dataclasses.dataclass(frozen=True)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]
    names = fixed + leaves

    def flatten(tree: T) -> tuple[list[Any], tuple[Any, ...]]:
        values = tree.__dict__
        return [values[name] for name in leaves], tuple([values[name] for name in fixed])

    def flatten_with_keys(tree: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(tree)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> T:
        return unchecked(cls, **dict(zip(names, (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
