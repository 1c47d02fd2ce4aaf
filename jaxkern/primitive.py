"""Turns an `Op` into a JAX primitive with all of its rules."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jaxkern import dispatch, partitioning
from jaxkern.meshes import copies, resharded, sharded_as, without_reduced
from jaxkern.qarray import QArray

if TYPE_CHECKING:
    from jaxkern.op import Op


def unforced(implementation: str | None) -> str | None:
    """For a part of a call, such as a derivative, that may be XLA's even under "cuda"."""
    return None if implementation == "cuda" else implementation


class Call(NamedTuple):
    """The one parameter of every primitive."""

    tree: Any
    implementation: str | None
    # The settings at trace time, which may be over when lowering starts.
    precision: str | None
    planned: dispatch.Capability | None

    def op(self, leaves: Sequence[Any]) -> "Op":
        return self.tree.unflatten(leaves)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.precision), dispatch.plan_for(self.planned):
            yield

    def why_fallback(self, op: "Op", platform: str) -> str | None:
        with self.settings():
            return dispatch.why_fallback(op, self.implementation, platform)

    def fallback(self, *leaves: jax.Array) -> list[jax.Array]:
        op = self.op(leaves)
        with self.settings(), jax.numpy_rank_promotion("allow"):
            return jax.tree.leaves(op.encoded(op.reference()))

    def on_any_mesh(self, *leaves: jax.Array) -> list[jax.Array]:
        """The fallback outside a lowering. It ignores shardings there too."""
        results = _abstract_eval(*map(jax.typeof, leaves), call=self)
        return sharded_as(self.fallback, [result.sharding for result in results])(*leaves)

    def kernel(self, *leaves: jax.Array, devices: int = 1) -> list[jax.Array]:
        with self.settings(), partitioning.over(devices):
            return jax.tree.leaves(self.op(leaves).launch(dispatch.target_card()))

    def split(self, *leaves: jax.Array) -> list[jax.Array]:
        with self.settings():
            return jax.tree.leaves(self.op(leaves).split(self.implementation))

    def __repr__(self) -> str:
        return f"Call(implementation={self.implementation!r})"


def define(name: str) -> Primitive:
    primitive = Primitive(f"jaxkern_{name}")
    primitive.multiple_results = True
    compiled = jax.jit(
        lambda *leaves, call: primitive.bind(*leaves, call=call), static_argnames="call"
    )

    def eager(*leaves: jax.Array, call: Call) -> Any:
        with jax.disable_jit(False):
            return compiled(*leaves, call=call)

    primitive.def_impl(eager)
    primitive.def_abstract_eval(_abstract_eval)
    mlir.register_lowering(primitive, functools.partial(_lower, False))
    mlir.register_lowering(primitive, functools.partial(_lower, True), platform="cuda")
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    ad.primitive_transposes[primitive] = _transpose
    return primitive


def vary_together(leaves: list[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, casts all operands to the same varying axes."""
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    union = frozenset().union(*varying)
    return [
        leaf if own == union else jax.lax.pcast(leaf, tuple(sorted(union - own)), to="varying")
        for leaf, own in zip(leaves, varying, strict=True)
    ]


def abstract_results(op: "Op") -> dict[str, Any]:
    return {name: result.abstract() for name, result in op.results().items()}


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    op = call.op(avals)
    lead = op.lead()

    def like_lead(result: jax.ShapeDtypeStruct) -> Any:
        shape = result.shape if op.keeps_columns else result.shape[:-1]
        shared = zip(lead.sharding.spec, lead.shape, shape, strict=False)
        spec = PartitionSpec(*(axis if old == new else None for axis, old, new in shared))
        sharding = lead.sharding.update(spec=spec)
        return lead.update(
            shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
        )

    return [like_lead(result) for result in jax.tree.leaves(abstract_results(op))]


def _lower(for_cuda: bool, context: Any, *operands: Any, call: Call) -> Any:
    op = call.op(context.avals_in)
    others = [platform for platform in context.module_context.platforms if platform != "cuda"]
    reason = call.why_fallback(op, "cuda" if for_cuda else others[0])
    if reason and call.implementation == "cuda":
        raise ValueError(f'{op.name} cannot run with implementation="cuda": {reason}')

    # The shape rule has settled the shardings, so the body is traced without them.
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        otherwise = call.split if op.is_fused else call.fallback
        devices = partitioning.device_count(context) // copies(op.lead())
        kernel = functools.partial(call.kernel, devices=devices)
        rule = mlir.lower_fun(otherwise if reason else kernel)
        return rule(context.replace(avals_in=plain), *operands)


def leaf_paths(op: "Op") -> list[list[str]]:
    """For each leaf, the names that lead to it."""
    paths = (path for path, _ in jax.tree.leaves_with_path(op))
    return [jax.tree_util.keystr(path, simple=True, separator=".").split(".") for path in paths]


def _batch(
    primitive: Primitive, axis: Any, leaves: Sequence[jax.Array], dims: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    def bind(*operands: jax.Array) -> list[jax.Array]:
        return primitive.bind(*operands, call=call)

    if all(dim is None for dim in dims):
        outputs = bind(*leaves)
        return outputs, [None] * len(outputs)

    op = call.op(leaves)
    paths = leaf_paths(op)
    mapped = {path[0] for path, dim in zip(paths, dims, strict=True) if dim is not None}
    if not op.batched or (op.is_fused and op.batched[0] not in mapped):
        outputs = jax.vmap(call.split if op.is_fused else call.on_any_mesh, tuple(dims))(*leaves)
        return outputs, [0] * len(outputs)
    if not mapped.issubset(op.batched):
        outputs = _loop(bind, leaves, dims)
        return outputs, [0] * len(outputs)

    def to_front(path: list[str], leaf: jax.Array, dim: int | None) -> jax.Array:
        if path[0] not in op.batched:
            return leaf
        if dim is None and path[-1] in op.broadcasting:
            return leaf[None]
        return batching.bdim_at_front(leaf, dim, axis.size, axis.explicit_mesh_axis)

    outputs = bind(*map(to_front, paths, leaves, dims))
    # A static scale is the same for the whole batch.
    out_dims = [0 if output.shape[0] == axis.size else None for output in outputs]
    return [o[0] if dim is None else o for o, dim in zip(outputs, out_dims, strict=True)], out_dims


def _loop(
    bind: Callable[..., list[jax.Array]], leaves: Sequence[jax.Array], dims: Sequence[int | None]
) -> list[jax.Array]:
    """One call for each example, since a kernel takes a single set of weights."""
    mapped = {i: jnp.moveaxis(leaves[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    return jax.lax.map(lambda one: bind(*replaced(leaves, one)), mapped)


def replaced(leaves: Sequence[jax.Array], new: dict[int, jax.Array]) -> list[jax.Array]:
    return [new.get(i, leaf) for i, leaf in enumerate(leaves)]


def moving_tangents(tangents: Sequence[Any]) -> dict[int, jax.Array]:
    """By their index, those that are not known to be zero."""
    return {
        i: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }


def jvp_at(f: Callable[..., Any], leaves: Sequence[jax.Array], moving: dict[int, jax.Array]) -> Any:
    """`jax.jvp`, with tangents for only some arguments."""
    primals = {i: leaves[i] for i in moving}
    return jax.jvp(lambda floats: f(*replaced(leaves, floats)), [primals], [moving])


def _jvp(
    primitive: Primitive, leaves: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
    op = call.op(leaves)
    paths = leaf_paths(op)
    parts = jax.tree.leaves(op, is_leaf=lambda part: isinstance(part, QArray))
    constant = [isinstance(part, QArray) for part in parts for _ in jax.tree.leaves(part)]
    moving = {i: tangent for i, tangent in moving_tangents(tangents).items() if not constant[i]}
    if moving and any(result.format.quantized for result in op.results().values()):
        raise TypeError(
            f"{op.name} has a quantized result, which cannot be differentiated. Keep the result "
            "in a float dtype and round it with jaxkern.fake_quantize."
        )
    if not moving:
        outputs = primitive.bind(*leaves, call=call)
        return outputs, [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    moving = {i: without_reduced(tangent) for i, tangent in moving.items()}
    with call.settings():
        named = {".".join(paths[i]): tangent for i, tangent in moving.items()}
        if own := op.differentiate(named, call.implementation):
            return jax.tree.leaves(own[0]), jax.tree.leaves(own[1])
    if op.is_fused:
        return jvp_at(call.split, leaves, moving)
    return primitive.bind(*leaves, call=call), jvp_at(call.on_any_mesh, leaves, moving)[1]


def _transpose(cotangents: Sequence[Any], *leaves: Any, call: Call) -> list[Any]:
    op = call.op([leaf.aval if ad.is_undefined_primal(leaf) else leaf for leaf in leaves])
    given = {n: x for n, x in op.by_name(cotangents).items() if not isinstance(x, ad.Zero)}
    if not given:
        return [None] * len(leaves)
    with call.settings():
        named: Any = op.transpose(given, unforced(call.implementation))
    linear = {i: leaf.aval for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)}
    if named is None:
        zeros = {i: ad.zeros_like_aval(aval.to_ct_aval()) for i, aval in linear.items()}
        _, pull_back = jax.vjp(lambda floats: call.on_any_mesh(*replaced(leaves, floats)), zeros)
        (gradients,) = pull_back(list(map(ad.instantiate_zeros, cotangents)))
    else:
        paths = leaf_paths(op)
        gradients = {i: resharded(named[".".join(paths[i])], linear[i].sharding) for i in linear}
    return [gradients.get(i) for i in range(len(leaves))]
