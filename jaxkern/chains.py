"""Launching a function's kernels so that each starts while the one before it ends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxkern import linker, partitioning
from jaxkern.meshes import is_on_mesh
from jaxkern.primitive import Call, jvp_at, moving_tangents


def chain[**P, R](f: Callable[P, R]) -> Callable[P, R]:
    """Returns `f`, with less time between its kernels under `jit`. The results are the same.

    From Hopper on, a kernel then sets itself up and fetches its weights while the one before it
    ends. That saves about 1 µs for each, wherever no operation of XLA's comes between them. The ops
    must be in `f` itself, and not in a `jit` or a loop within it. It saves nothing on a mesh, under
    differentiation, or under `vmap`, where every result counts as mapped.

    Args:
        f: Takes anything, and returns a pytree of arrays.

    >>> twice = jax.jit(jk.chain(lambda x, weight: jk.linear(jk.linear(x, weight), weight)))
    >>> twice(jnp.ones((4, 64)), jnp.eye(64)).shape
    (4, 64)
    """

    @functools.wraps(f)
    def chained(*args: P.args, **kwargs: P.kwargs) -> R:
        traced = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.core.Tracer)]
        if not traced or any(map(is_on_mesh, traced)):
            return f(*args, **kwargs)
        closure, shapes = jax.make_jaxpr(lambda: f(*args, **kwargs), return_shape=True)()

        def run(*operands: Any) -> list[Any]:
            return jax.core.eval_jaxpr(closure.jaxpr, operands)

        if closure.effects:
            results = run(*closure.consts)
        else:  # A primitive's parameter must hold no tracer.
            program = jax.make_jaxpr(run)(*closure.consts)
            results = _chain_p.bind(*closure.consts, program=program)
        return cast(R, jax.tree.unflatten(jax.tree.structure(shapes), results))

    return chained


def _unchained(*operands: Any, program: Any) -> Any:
    return jaxpr_as_fun(program)(*operands)


def _as_launches(equation: JaxprEqn, *operands: Any) -> Sequence[Any]:
    call = equation.params.get("call")
    if isinstance(call, Call):
        op = call.op([atom.aval for atom in equation.invars])
        if not call.why_fallback(op, "cuda"):
            return call.kernel(*map(jax.numpy.asarray, operands))
    return linker.rebind(equation, *operands)


def _linked(*operands: Any, program: Any) -> list[Any]:
    def launch(*operands: Any) -> list[Any]:
        values = linker.Values(program, operands)
        for equation in program.jaxpr.eqns:
            values.run(equation, _as_launches)
        return values.read(program.jaxpr.outvars)

    return linker.run_linked(jax.make_jaxpr(launch)(*operands), *operands)


def _lower_for_cuda(context: Any, *operands: Any, program: Any) -> Any:
    # In a program for several platforms or devices, each op has to choose for itself.
    alone = len(context.module_context.platforms) == partitioning.device_count(context) == 1
    return mlir.lower_fun(_linked if alone else _unchained)(context, *operands, program=program)


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, program: Any) -> Any:
    if all(dim is None for dim in dims):
        results = _chain_p.bind(*operands, program=program)
        return results, [None] * len(results)
    results = jax.vmap(jaxpr_as_fun(program), tuple(dims))(*operands)
    return results, [0] * len(results)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, program: Any) -> Any:
    return jvp_at(jaxpr_as_fun(program), operands, moving_tangents(tangents))


_chain_p = Primitive("jaxkern_chain")
_chain_p.multiple_results = True
_chain_p.def_impl(_unchained)
_chain_p.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_chain_p, mlir.lower_fun(_unchained))
mlir.register_lowering(_chain_p, _lower_for_cuda, platform="cuda")
batching.fancy_primitive_batchers[_chain_p] = _batch
ad.primitive_jvps[_chain_p] = _jvp
