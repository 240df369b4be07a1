"""Lowers each primitive to JAX. It must be traced under `tracing_settings`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import I32, I64, U64, DType, is_complex, is_float
from gpudsl.base.errors import out_of_range
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Shape, Step, TensorType, is_call
from gpudsl.graph.scalar_ir import Program
from gpudsl.graph.scalar_ops import PART_OPS
from gpudsl.interpreters.jax import reductions, scalars
from gpudsl.interpreters.jax.faults import Check, Fault
from gpudsl.interpreters.jax.library import LIBRARY
from gpudsl.interpreters.jax.meshes import varying_as
from gpudsl.interpreters.jax.programs import MaskedRun
from gpudsl.interpreters.jax.scans import as_scan
from gpudsl.interpreters.jax.windows import (
    StridedWindows,
    take_range,
    windows,
    with_strided_windows,
)
from gpudsl.passes.complex_numbers import with_parts
from gpudsl.passes.kernel_inlining import flatten


class Lowering:
    """One trace of a graph. Nothing traps: `fault` records the first failure, and work goes on.

    Without `checked`, it records nothing. `x64` is the mode of whoever will transform the trace.

    Attributes:
        one: See `scalars.apply`.
        checks: What `fault` refers to.
    """

    def __init__(
        self,
        one: Array | None,
        parameters: Sequence[Array] = (),
        *,
        checked: bool = True,
        x64: bool = True,
    ) -> None:
        self.one = one
        self._checked, self._x64 = checked, x64
        self._numbers: dict[tuple[int, ...], int] = {}
        self.checks: list[Check] = []
        self.fault = Fault(jnp.asarray(-1, I32), jnp.asarray(0, I64))
        self._parameters = parameters

    def evaluate(
        self, graph: Graph, inputs: Sequence[Array], path: tuple[int, ...] = ()
    ) -> list[Array]:
        """The outputs of `graph`."""
        values: list[Any] = []
        graph = with_strided_windows(graph)
        for step_id, step in enumerate(graph.steps):
            xs = [values[operand] for operand in step.operands]
            if not graph.use_counts[step_id]:
                values.append(None)
            elif 0 in step.shape:
                values.append(jnp.zeros(step.shape, step.dtype))
            else:
                values.append(self._step(graph, step, xs, inputs, (*path, step_id)))
        return [values[step_id] for step_id in graph.outputs]

    def require(self, holds: Array, values: Array, check: Check) -> None:
        """Records the first of `values` for which `holds` is false, unless something has failed."""
        if not self._checked:
            return
        first = lax.argmin(holds.ravel().astype(np.uint8), 0, reductions.index_type(holds.size))
        is_new = (self.fault.check < 0) & ~holds.all()
        found = reductions.take(values.ravel(), first, 0).astype(I64)
        key = (*check.path, check.reason)  # JAX may trace it again.
        number = self._numbers.setdefault(key, len(self.checks))
        self.checks[number : number + 1] = [check]
        self.fault = Fault(
            jnp.where(is_new, number, self.fault.check), jnp.where(is_new, found, self.fault.value)
        )

    def repeat(
        self, loop: p.Loop, xs: Sequence[Array], path: tuple[int, ...], most: Array | None = None
    ) -> list[Array]:
        """The carried values when `loop` ends or fails, or after `most` trips."""
        count = len(loop.body.outputs)

        def trip(state: Any) -> Any:
            carried, fault, done = state
            results, fault = self._body(loop.body, (*path, 0), fault, *carried, *xs[count:])
            return varying_as(xs, (results, fault, done + 1))

        def condition(state: Any) -> Any:
            carried, fault, done = state
            return carried[0].reshape(()) & (fault.check < 0) & (most is None or done < most)

        state = varying_as(xs, (list(xs[:count]), self.fault, jnp.asarray(0, I32)))
        results, self.fault, _ = lax.while_loop(condition, trip, state)
        return list(results)

    def _scan(
        self, graph: Graph, step: Step, loop: p.Loop, xs: Sequence[Array], path: tuple[int, ...]
    ) -> list[Array]:
        """A loop with a known number of trips, which JAX can differentiate in reverse."""
        assert loop.trips is not None
        constants = (constant_at(graph, operand) for operand in step.operands)
        initial = [
            int(constant.value(I64).item()) if constant and x.dtype == I64 else None
            for constant, x in zip(constants, xs, strict=True)
        ]
        body, reads, writes = as_scan(loop.body, loop.trips, initial, self._is_transformable)
        count, orders = len(body.outputs), [*writes.values(), *(rows for _, rows in reads)]
        direction = -1 if orders and orders[0].step < 0 else 1
        kept = [k for k in range(count) if k not in writes]

        def trip(state: Any, rows: list[Array]) -> Any:
            carried, fault = state
            inputs = [*(carried.get(k, x) for k, x in enumerate(xs)), *rows]
            results, fault = self._body(body, (*path, 0), fault, *inputs)
            state = {k: results[k] for k in kept}, fault
            return varying_as(xs, state), {k: results[k] for k in writes}

        (results, self.fault), stacks = lax.scan(
            trip,
            varying_as(xs, ({k: xs[k] for k in kept}, self.fault)),
            [take_range(xs[k], rows[::direction], 0) for k, rows in reads],
            length=loop.trips,
            reverse=direction < 0,
        )
        for k, rows in writes.items():
            results[k] = take_range(stacks[k], rows[::direction], 0).reshape(xs[k].shape)
        return [results[k] for k in range(count)]

    def _branch(self, branch: p.Branch, xs: Sequence[Array], path: tuple[int, ...]) -> list[Array]:
        def side(body: int, fault: Fault, *given: Array) -> Any:
            if _may_go_on(branch.bodies[body]):
                # `jax.vmap` runs both sides. A lane that takes the other one counts as failed in
                # this one, so that it makes no trips.
                is_taken = given[0].reshape(()) == (body == 0)
                fault = fault._replace(check=jnp.where(is_taken, fault.check, 0))
            return varying_as(xs, self._body(branch.bodies[body], (*path, body), fault, *given))

        sides = partial(side, 0), partial(side, 1)
        results, self.fault = lax.cond(xs[0].reshape(()), *sides, self.fault, *xs)
        return list(results)

    def _body(self, body: Graph, path: tuple[int, ...], fault: Fault, *xs: Array) -> Any:
        """The outputs of `body` and the fault after it. Its tracers do not outlive the call."""
        outside, self.fault = self.fault, fault
        results = self.evaluate(body, xs, path)
        fault, self.fault = self.fault, outside
        return results, fault

    def _run(
        self, program: Program, shape: Shape, xs: Sequence[Array], path: tuple[int, ...]
    ) -> list[Array]:
        flat = flatten(program, prints=False)
        arguments, tables = xs[: len(flat.parameters)], xs[len(flat.parameters) :]
        masked = MaskedRun(flat, math.prod(shape), tables, self._masked, partial(varying_as, xs))
        results = masked.run(arguments, self.fault.check < 0)
        shapes = [table.shape for table in tables]
        if program.reasons:
            *results, reasons, indices = results
            first = reductions.reduce("argmax", reasons > 0, (0,)).reshape(())
            for number, reason in enumerate(program.reasons, 1):
                check = Check(path, I64, partial(reason.error, tables=shapes), number)
                self.require(reasons[first] != number, indices[first], check)
        return [result.reshape(shape) for result in results]

    def _masked(self, name: str, xs: Sequence[Array], dtype: DType, active: Array) -> Array:
        """A scalar operation of a kernel. Only the `active` elements of its result are used."""
        return scalars.apply(name, xs, dtype, self.one)

    def _step(
        self, graph: Graph, step: Step, xs: Any, inputs: Sequence[Array], path: tuple[int, ...]
    ) -> Any:
        if parts := _by_parts(step, tuple(graph.steps[x].type for x in step.operands)):
            return self.evaluate(parts, xs, (*path, 0))[0]
        match step.op:
            case p.Map("real" | "imag" | "complex" as name):
                return getattr(lax, name)(*jnp.broadcast_arrays(*xs))
            case p.Input(index):
                return inputs[index]
            case p.Parameter(index):
                return self._parameters[index]
            case p.Constant() as constant:
                return jnp.asarray(constant.value(step.dtype))
            case p.Iota():
                return lax.iota(I64, step.shape[0])
            case p.Map(name):
                return scalars.apply(name, xs, step.dtype, self.one)
            case p.Reshape():
                return xs[0].reshape(step.shape)
            case p.Broadcast():
                return jnp.broadcast_to(xs[0], step.shape)
            case p.Transpose(axes):
                return lax.transpose(xs[0], axes)
            case p.Slice() as place:
                lows, highs, strides, backwards = _extent(place, step.shape)
                return lax.rev(lax.slice(xs[0], lows, highs, strides), backwards)
            case p.Window(axis):
                return windows(xs[0], axis, range(step.shape[axis]), range(step.shape[-1]))
            case StridedWindows() as strided:
                return strided.of(xs[0])
            case p.Assemble(places):
                return _assemble(step.shape, places, xs)
            case p.CheckIndex(axis, length) as op:
                x = xs[0] if xs[0].dtype == U64 else xs[0].astype(I64)
                check = Check(path, x.dtype, lambda index: out_of_range(index, axis, length))
                self.require((x < length) & (x >= (0 if x.dtype == U64 else op.least)), x, check)
                return jnp.where(x < 0, x - op.least, jnp.minimum(x, length)).astype(I64)
            case p.Gather(axis):
                return reductions.take(xs[0], xs[1], axis)
            case p.Scatter(combine):
                return reductions.scatter(combine, *xs)
            case p.Sort():
                return reductions.argsort(xs[0])
            case p.Scan(monoid, axis):
                return reductions.scan(monoid, xs[0], axis)
            case p.Reduce(monoid, axes):
                result = reductions.reduce(monoid, xs[0], axes).reshape(step.shape)
                return self._from_zero(result) if monoid == "sum" else result
            case p.Call("matmul") if self._is_transformable(step.dtype):
                return self._from_zero(reductions.matmul(*xs))
            case p.Call(name, _, attributes) if name in LIBRARY:
                results = list(LIBRARY[name](*xs, **dict(attributes)))
                return results[0] if len(results) == 1 else results
            case p.Call("barrier"):
                return lax.optimization_barrier((xs[0], lax.stop_gradient(xs[1])))[0]  # type: ignore[no-untyped-call]
            case p.Call(_, body):
                results = self.evaluate(body, xs, (*path, 0))
                return results[0] if len(results) == 1 else results
            case p.Loop(_, None) as loop:
                return self.repeat(loop, xs, path)
            case p.Loop() as loop:
                return self._scan(graph, step, loop, xs, path)
            case p.Branch() as branch:
                return self._branch(branch, xs, path)
            case p.Run(program):
                return self._run(program, step.shape, xs, path)
            case p.Result(index):
                return xs[0][index]

    def _is_transformable(self, dtype: DType) -> bool:
        """Outside its x64 mode, JAX narrows a 64-bit product or stack that it transforms."""
        return self._x64 or dtype.itemsize < 8

    def _from_zero(self, total: Array) -> Array:
        """A sum starts from +0, which XLA leaves out when there is one term."""
        if self.one is None or not is_float(total.dtype):
            return total
        return scalars.apply("add", [total, jnp.zeros((), total.dtype)], total.dtype, self.one)


def alone(step: Step, operands: Sequence[TensorType]) -> Graph:
    """The graph of one step, whose inputs are its `operands`."""
    inputs = [Step(p.Input(k), (), *kind) for k, kind in enumerate(operands)]
    return Graph((*inputs, step._replace(operands=tuple(range(len(inputs))))), (len(inputs),))


def _by_parts(step: Step, operands: tuple[TensorType, ...]) -> Graph | None:
    """For arithmetic on complex numbers, a graph that does it on their parts.

    XLA's own overflows early, and has other special values.
    """
    if not any(is_complex(dtype) for _, dtype in (step.type, *operands)):
        return None
    is_arithmetic = isinstance(step.op, p.Map | p.Reduce | p.Scan | p.Scatter)
    if (is_arithmetic and step.name not in PART_OPS) or is_call(step, "matmul"):
        return with_parts(alone(step, operands))
    return None


def constant_at(graph: Graph, position: int) -> p.Constant | None:
    """The constant that every element of a step is, if there is one."""
    while isinstance((step := graph.steps[position]).op, p.View):
        (position,) = step.operands
    return step.op if isinstance(step.op, p.Constant) else None


def _may_go_on(graph: Graph) -> bool:
    """Whether it has a loop that might never end."""
    return any(
        op.trips is None
        if isinstance(op, p.Loop)
        else isinstance(op, p.Run) and op.program.may_go_on
        for op in (step.op for _, step, _ in graph.nested(calls=True))
    )


def _extent(place: p.Slice, shape: Shape) -> tuple[list[int], ...]:
    """The bounds and strides of a slice taken forwards, and the axes on which it runs backwards."""
    ends = [
        (a, a + (n - 1) * by) for a, by, n in zip(place.starts, place.steps, shape, strict=True)
    ]
    backwards = [k for k, by in enumerate(place.steps) if by < 0]
    return list(map(min, ends)), [max(x) + 1 for x in ends], list(map(abs, place.steps)), backwards


def _assemble(shape: Shape, places: Sequence[p.Slice], parts: Sequence[Array]) -> Array:
    extents = [_extent(place, part.shape) for place, part in zip(places, parts, strict=True)]
    parts = [lax.rev(part, extent[3]) for part, extent in zip(parts, extents, strict=True)]
    for axis, length in enumerate(shape):
        bounds = [0, *np.cumsum([part.shape[axis] for part in parts])]
        in_a_row = bounds[-1] == length and bounds[:-1] == [lows[axis] for lows, *_ in extents]
        is_whole = (part.size // part.shape[axis] * length == np.prod(shape) for part in parts)
        if in_a_row and all(is_whole) and all(set(extent[2]) == {1} for extent in extents):
            return lax.concatenate(parts, axis)
    result = jnp.zeros(shape, parts[0].dtype)
    for part, (lows, highs, strides, _) in zip(parts, extents, strict=True):
        if set(strides) <= {1}:
            starts = np.array(lows, reductions.index_type(max(shape, default=0)))
            result = lax.dynamic_update_slice(result, part, list(starts))
        else:
            ends = zip(lows, shape, highs, strides, strict=True)
            gaps = [(low, size - high, by - 1) for low, size, high, by in ends]
            covered = lax.pad(jnp.ones(part.shape, bool), False, gaps)
            result = jnp.where(covered, lax.pad(part, np.zeros((), part.dtype), gaps), result)
    return result
