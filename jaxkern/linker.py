"""Links a program's consecutive launches into custom calls of `ffi/chain/handler.cc`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxkern.launch import aligned_or_spared, byte_size, launch_p, spare_for

# XLA records a CUDA graph only for this many calls in a row. Without one, the host would take
# longer to launch small kernels than they take to run.
_LEAST_CALLS = 5
# These can walk their rows backwards, and so start on what the last kernel has left in L2.
_TURNING = ("linear", "linear_skip_layer_norm", "projected_attention")
# XLA_FFI_DataType
_DTYPES = {
    "bool": 1,
    "int8": 2,
    "int32": 4,
    "uint8": 6,
    "uint32": 8,
    "float16": 10,
    "float32": 11,
    "bfloat16": 16,
    "float8_e4m3fn": 20,
    "int4": 21,
}


def rebind(equation: JaxprEqn, *values: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


class Values(dict[Any, Any]):
    """Those of a closed jaxpr's variables, as far as they are known."""

    def __init__(self, program: Any, args: Sequence[Any]) -> None:
        variables = (*program.jaxpr.constvars, *program.jaxpr.invars)
        super().__init__(zip(variables, (*program.consts, *args), strict=True))

    def read(self, atoms: Iterable[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else self[atom] for atom in atoms]

    def run(self, equation: JaxprEqn, bind: Callable[..., Sequence[Any]] = rebind) -> None:
        results = bind(equation, *self.read(equation.invars))
        self.update(zip(equation.outvars, results, strict=True))


def _avals(atoms: Iterable[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _view_offset(equation: JaxprEqn) -> int | None:
    """Where the result starts, if it is just some of the operand's bytes."""
    primitive, params = equation.primitive, equation.params
    reshapes = (primitives.reshape_p, primitives.squeeze_p, primitives.broadcast_in_dim_p)
    if primitive not in (*reshapes, primitives.slice_p) or isinstance(equation.invars[0], Literal):
        return None
    whole, part = _avals([equation.invars[0], *equation.outvars])
    if whole.dtype.name not in _DTYPES:
        return None
    if primitive in reshapes:
        order = list(params.get("broadcast_dimensions") or params.get("dimensions") or ())
        transposes = order != sorted(order)
        return 0 if part.size == whole.size and not transposes else None
    if not part.ndim or part.shape[1:] != whole.shape[1:] or set(params["strides"] or ()) - {1}:
        return None
    skipped = params["start_indices"][0] * math.prod(whole.shape[1:])
    offset, bits = divmod(skipped * jax.dtypes.itemsize_bits(whole.dtype), 8)
    return offset if not bits and (offset % 16 == 0 or part.size == 1) else None


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """XLA could not drop an unused launch once it is linked."""
    used, needed = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not used.isdisjoint(map(id, equation.outvars)):
            used.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _can_link(equation: JaxprEqn) -> bool:
    avals = _avals([*equation.invars, *equation.outvars])
    return (
        equation.primitive is launch_p
        and not equation.params["launch"].aliases
        and all(aval.dtype.name in _DTYPES for aval in avals)
    )


class _Results:
    """Those of one custom call. What its steps alone need shares a few of them, as bytes."""

    def __init__(self) -> None:
        self.shapes: list[jax.ShapeDtypeStruct] = []
        self.free: list[int] = []

    def add(self, aval: Any) -> int:
        self.shapes.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        return len(self.shapes) - 1

    def borrow(self, aval: Any) -> int:
        size = byte_size(aval)
        fitting = (i for i in self.free if size / 2 <= self.shapes[i].size <= 2 * size)
        index = min(fitting, key=lambda i: abs(self.shapes[i].size - size), default=None)
        if index is None:
            return self.add(jax.ShapeDtypeStruct((size,), jnp.uint8))
        self.free.remove(index)
        self.shapes[index] = self.shapes[index].update(shape=(max(size, self.shapes[index].size),))
        return index


class _Place(NamedTuple):
    base: int  # The id of the atom whose buffer it is. A literal has no hash.
    offset: int


class _Linker(Values):
    def __init__(self, program: Any, args: Sequence[Any]) -> None:
        super().__init__(program, args)
        self._backwards = False
        self._views: dict[Any, JaxprEqn] = {}
        self._steps: list[JaxprEqn] = []
        self._atoms: dict[int, Any] = {}
        self._places: dict[int, _Place] = {}
        self._last_use: dict[int, float] = {}
        for equation in _needed(program.jaxpr):
            offset = _view_offset(equation)
            if offset is None:
                self._use(equation.invars, len(self._steps))
                self._steps.append(equation)
            else:
                (view,), whole = equation.outvars, self._place(equation.invars[0])
                self._views[view] = equation
                self._places[id(view)] = _Place(whole.base, whole.offset + offset)
        self._use(program.jaxpr.outvars, math.inf)

    def __missing__(self, view: Any) -> Any:
        """Only XLA's own operations need a view as an array."""
        self.run(self._views[view])
        return self[view]

    def _place(self, atom: Any) -> _Place:
        self._atoms[id(atom)] = atom
        return self._places.get(id(atom), _Place(id(atom), 0))

    def _use(self, atoms: Iterable[Any], step: float) -> None:
        self._last_use.update((self._place(atom).base, step) for atom in atoms)

    def run_all(self) -> None:
        """An operation of XLA's goes ahead of the launches that it does not depend on."""
        waiting: list[int] = []
        awaited: set[int] = set()
        for i, step in enumerate(self._steps):
            if _can_link(step):
                waiting.append(i)
                awaited.update(map(id, step.outvars))
                continue
            if any(self._place(atom).base in awaited for atom in step.invars):
                self._launch(waiting)
                waiting, awaited = [], set()
            self.run(step)
        self._launch(waiting)

    def _launch(self, numbers: list[int]) -> None:
        for part in np.array_split(np.array(numbers, int), _LEAST_CALLS):
            if len(part):
                self._call(part.tolist())

    def _call(self, numbers: list[int]) -> None:
        steps = [self._steps[i] for i in numbers]
        read = (self._place(atom).base for step in steps for atom in step.invars)
        written = {id(var) for step in steps for var in step.outvars}
        inputs = [base for base in dict.fromkeys(read) if base not in written]
        indices = {base: i for i, base in enumerate(inputs)}
        results, kept, buffers, attributes = _Results(), {}, [], {}

        def describe(index: int, aval: Any, offset: int = 0) -> None:
            buffers.extend([index, offset, _DTYPES[aval.dtype.name], aval.ndim, *aval.shape])

        for count, (number, step) in enumerate(zip(numbers, steps, strict=True)):
            launch = step.params["launch"]
            self._backwards = launch.handler in _TURNING and not self._backwards
            own = {"handler": launch.handler, "backwards": self._backwards}
            attributes[f"step{count}"] = launch.attributes() | own
            places = [(atom.aval, self._place(atom)) for atom in step.invars]
            for aval, (base, offset) in places:
                describe(indices[base], aval, offset)
            for var in step.outvars:
                if self._last_use.get(id(var), number) > numbers[-1]:
                    index = kept[var] = results.add(var.aval)
                else:
                    index = results.borrow(var.aval)
                indices[id(var)] = len(inputs) + index
                describe(len(inputs) + index, var.aval)
            spare = spare_for(a for a, at in places if at.base not in written or at.offset % 16)
            index = results.borrow(spare)
            describe(len(inputs) + index, spare)

            used = dict.fromkeys([*(at.base for _, at in places), *map(id, step.outvars)])
            done = (b for b in used if b in written and self._last_use.get(b, number) == number)
            results.free += [index, *(indices[base] - len(inputs) for base in done)]

        arrays = jax.ffi.ffi_call("jaxkern_chain", results.shapes)(
            *map(aligned_or_spared, self.read(self._atoms[base] for base in inputs)),
            operands="operand," * len(inputs),
            results="result," * len(results.shapes),
            steps=np.int64(len(steps)),
            buffers=np.array(buffers, np.int64),
            **attributes,
        )
        self.update((var, arrays[index]) for var, index in kept.items())


def run_linked(program: Any, *args: Any) -> list[Any]:
    """Traces a closed jaxpr, with its launches linked."""
    linker = _Linker(program, args)
    linker.run_all()
    return linker.read(program.jaxpr.outvars)
