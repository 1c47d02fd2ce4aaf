"""What ops and layers need to know of JAX's meshes."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp


def is_on_mesh(x: Any) -> bool:
    return not (jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty)


def size_without(mesh: Any, axes: Collection[Any]) -> int:
    return math.prod(size for name, size in mesh.shape.items() if name not in axes)


def most_shards(x: Any) -> int | None:
    """Over how many devices XLA may split `x`, or None if no mesh shows."""
    for mesh in (jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh):
        if not mesh.empty:
            return size_without(mesh, mesh.manual_axes)
    return None


def copies(aval: Any) -> int:
    """Over how many devices Explicit axes are known to repeat an array."""
    mesh, used = aval.sharding.mesh, jax.tree.leaves(tuple(aval.sharding.spec.partitions))
    return math.prod(mesh.shape[name] for name in mesh.explicit_axes if name not in used)


def sharded_as(f: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
    """`f` with its results sharded so, and the rest left to XLA even on Explicit axes."""
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    return jax.sharding.auto_axes(f, axes=axes, out_sharding=shardings) if axes else f


def resharded(x: jax.Array, sharding: Any) -> jax.Array:
    """Only Explicit axes show in an array's type, and only they change."""
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def without_reduced(tangent: jax.Array) -> jax.Array:
    """The same values, taken from one device of each axis that they are `reduced` on.

    So that device alone holds the unreduced gradient. Left to itself, JAX 0.11.2 may give each
    device the whole of it.
    """
    sharding = jax.typeof(tangent).sharding
    if not (axes := tuple(sorted(sharding.spec.reduced))):
        return tangent

    def from_first(x: jax.Array) -> jax.Array:
        own = jax.lax.pcast(x, axes, to="varying")
        return jax.lax.psum(jnp.where(jax.lax.axis_index(axes) == 0, own, 0), axes)

    mesh, spec = sharding.mesh, sharding.spec
    return jax.shard_map(
        from_first,
        mesh=mesh,
        in_specs=spec,
        out_specs=spec.update(reduced=frozenset()),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )(tangent)


def leading(x: jax.Array, axes: int) -> Any:
    """The sharding that splits the first `axes` axes as `x` does, and no others."""
    sharding = jax.typeof(x).sharding
    return sharding.update(spec=jax.P(*sharding.spec[:axes]))
