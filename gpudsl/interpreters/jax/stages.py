"""Runs a graph as a few XLA calls, most often one.

XLA cannot be interrupted, and takes more than linear time to compile. So a long graph is cut into
pieces, and a loop that may run for long gets a bounded number of trips in each call.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from gpudsl.base.dtypes import F32, I32
from gpudsl.base.errors import GPUError
from gpudsl.graph.graph import Graph, Step, is_multi_result
from gpudsl.graph.primitives import Branch, Control, Input, Loop, Parameter, Result
from gpudsl.interpreters.jax.lowering import Check, Lowering, failure
from gpudsl.reports.cost import count_flops

# In one piece. On AVX-512, XLA took 3 s to compile a chain with 500 operands, and over 20 GB for
# one with 1,000.
_MOST_STEPS, _MOST_OPERANDS = 1000, 256
_MOST_WORK = 1 << 28  # In a loop that cannot be interrupted, counted in additions.
_WORK_OF_A_STEP = 100
_SECONDS_IN_A_CALL = 0.05  # What the trips given to one call aim at.
_AS_WRITTEN: dict[str, str | bool] = {
    "xla_disable_hlo_passes": "algsimp,simplify-fp-conversions",
    "xla_allow_excess_precision": False,
    # Without the simplifier before it, this library gives wrong minima of bytes.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_enable_fast_min_max": False,
}


class Piece:
    """One compiled XLA program. Given a loop, its last operand is the most trips to make."""

    def __init__(self, work: Graph | Loop, operands: Sequence[Step], device: Any) -> None:
        self.checks: list[Check] = []
        self.steps = len((work.body if isinstance(work, Loop) else work).steps)

        def gpudsl(one: Array, *xs: Array) -> Any:
            lowering = Lowering(one)
            if isinstance(work, Loop):
                results = lowering.repeat(work, xs[:-1], (0,), most=xs[-1])
            else:
                results = lowering.evaluate(work, xs)
            self.checks = lowering.checks
            return results, lowering.fault if self.checks else None

        there = jax.sharding.SingleDeviceSharding(device)
        kinds = [((), F32), *((step.shape, step.dtype) for step in operands)]
        kinds += [((), I32)] * isinstance(work, Loop)
        specs = [jax.ShapeDtypeStruct(*kind, sharding=there) for kind in kinds]  # type: ignore[no-untyped-call]
        self.compiled = jax.jit(gpudsl, out_shardings=there).lower(*specs).compile(_AS_WRITTEN)
        self.workspace_bytes = getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", 0)
        self._one = jax.device_put(np.float32(1), device)

    def __call__(self, xs: Sequence[Any]) -> list[Array]:
        results, fault = self.compiled(self._one, *xs)
        for each in results:
            each.block_until_ready()
        if fault is not None and (error := failure(self.checks, fault)):
            raise error
        return list(results)


Compile: TypeAlias = Callable[[Graph | Loop, Sequence[Step]], Piece]


def compiler(device: Any) -> Compile:
    """Makes pieces for `device`. Equal ones, as a long unrolled loop has, are compiled once."""
    pieces: dict[object, Piece] = {}

    def piece(work: Graph | Loop, operands: Sequence[Step]) -> Piece:
        key = work, *((step.shape, step.dtype) for step in operands)
        if key not in pieces:
            pieces[key] = Piece(work, operands, device)
        return pieces[key]

    return piece


class _Stage(NamedTuple):
    run: Callable[[Sequence[Any]], Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]
    blames: Sequence[int]  # The position in the graph of each step that `run` may blame.
    workspace_bytes: int


class Program:
    """A graph that is ready to run.

    Attributes:
        pieces: What was compiled for it.
        workspace_bytes: The most that is live besides its inputs and outputs.
    """

    def __init__(self, graph: Graph, piece: Compile) -> None:
        self.pieces: list[Piece] = []
        self.steps = len(graph.steps)
        self._graph, self._piece = graph, piece
        self._last_use = {each: at for at, x in enumerate(graph.steps) for each in x.operands}
        self._last_use.update(dict.fromkeys(graph.outputs, len(graph.steps)))
        self._given = [
            (at, step.op)
            for at, step in enumerate(graph.steps)
            if isinstance(step.op, Input | Parameter)
        ]
        self._stages = list(self._cut())
        last_read = {at: stage for stage in self._stages for at in stage.reads}
        self._dropped = [
            [at for at in set(stage.reads) - set(graph.outputs) if last_read[at] is stage]
            for stage in self._stages
        ]
        self.workspace_bytes, live = 0, {}
        for stage, dropped in zip(self._stages, self._dropped, strict=True):
            kept = (at for at in stage.writes if at not in graph.outputs)
            live.update({at: graph.steps[at].nbytes for at in kept})
            peak = sum(live.values()) + stage.workspace_bytes
            self.workspace_bytes = max(self.workspace_bytes, peak)
            live = {at: size for at, size in live.items() if at not in dropped}

    def __call__(self, inputs: Sequence[Any], scalars: Sequence[Any] = ()) -> list[Any]:
        values: dict[int, Any] = {
            at: (inputs if isinstance(op, Input) else scalars)[op.index] for at, op in self._given
        }
        for stage, dropped in zip(self._stages, self._dropped, strict=True):
            try:
                results = stage.run([values[at] for at in stage.reads])
            except GPUError as error:
                error._path = (stage.blames[error._path[0]], *error._path[1:])
                raise
            values.update(zip(stage.writes, results, strict=True))
            for at in dropped:
                del values[at]
        return [values[at] for at in self._graph.outputs]

    def _cut(self) -> Iterator[_Stage]:
        steps = self._graph.steps
        pending: list[int] = []
        touched: set[int] = set()  # Those steps and their operands.
        results: dict[int, list[int]] = {}
        for at, step in enumerate(steps):
            if isinstance(step.op, Result):
                results.setdefault(step.operands[0], []).append(at)
        for at, step in enumerate(steps):
            if isinstance(step.op, Control) and _may_run_long(step.op):
                yield from self._straight(pending, at)
                yield self._driven(at, step.op, results.get(at, []))
                pending, touched = [], set()
            elif not isinstance(step.op, Input | Parameter | Result):
                pending += [at, *results.get(at, [])]
                touched.update((at, *results.get(at, []), *step.operands))
            if len(pending) >= _MOST_STEPS or len(touched) - len(pending) >= _MOST_OPERANDS:
                yield from self._straight(pending, at + 1)
                pending, touched = [], set()
        yield from self._straight(pending, len(steps))

    def _straight(self, positions: list[int], end: int) -> Iterator[_Stage]:
        """One call for the steps at `positions`, whose other users come at `end` or later."""
        if not positions:
            return
        steps, inside = self._graph.steps, set(positions)
        used = dict.fromkeys(each for at in positions for each in steps[at].operands)
        reads = [at for at in used if at not in inside]
        new = {at: k for k, at in enumerate([*reads, *positions])}
        writes = [
            at
            for at in positions
            if self._last_use.get(at, 0) >= end and not is_multi_result(steps[at].op)
        ]
        own = [steps[at]._replace(op=Input(k), operands=()) for k, at in enumerate(reads)]
        own += [
            steps[at]._replace(operands=tuple(new[each] for each in steps[at].operands))
            for at in positions
        ]
        piece = self._piece(Graph(tuple(own), tuple(new[at] for at in writes)), own[: len(reads)])
        self.pieces.append(piece)
        yield _Stage(piece, reads, writes, list(new), piece.workspace_bytes)

    def _driven(self, at: int, op: Control, results: list[int]) -> _Stage:
        """A loop or a branch that Python steers."""
        steps, body = self._graph.steps, op.bodies[0]
        run: Callable[[Sequence[Any]], Sequence[Any]]
        if isinstance(op, Loop) and not _has_long_loop(body):
            piece = self._piece(op, [steps[each] for each in steps[at].operands])
            run, pieces, inner = _in_bursts(piece), [piece], piece.workspace_bytes
        else:
            bodies = [Program(each, self._piece) for each in op.bodies]
            run, pieces = _step_by_step(op, bodies), [x for each in bodies for x in each.pieces]
            inner = max(each.workspace_bytes for each in bodies)
        self.pieces += pieces
        indices = [each.index for each in (steps[k].op for k in results) if type(each) is Result]

        def picked(xs: Sequence[Any]) -> list[Any]:
            return list(map(run(xs).__getitem__, indices))

        carried = sum(body.steps[each].nbytes for each in body.outputs)
        return _Stage(picked, steps[at].operands, results, [at], inner + carried)


def _in_bursts(piece: Piece) -> Callable[[Sequence[Any]], list[Any]]:
    def run(operands: Sequence[Any]) -> list[Any]:
        xs, trips = list(operands), 1
        while np.asarray(xs[0]):
            started = time.perf_counter()
            results = piece([*xs, np.int32(trips)])
            xs[: len(results)] = results
            growth = min(_SECONDS_IN_A_CALL / (time.perf_counter() - started + 1e-9), 64)
            trips = min(max(int(trips * growth), 1), 1 << 30)
        return xs

    return run


def _step_by_step(op: Control, bodies: Sequence[Program]) -> Callable[[Sequence[Any]], list[Any]]:
    def enter(body: int, xs: Sequence[Any]) -> list[Any]:
        try:
            return bodies[body](xs)
        except GPUError as error:
            raise error.within(0, body) from None

    def run(operands: Sequence[Any]) -> list[Any]:
        xs = list(operands)
        if isinstance(op, Branch):
            return enter(0 if np.asarray(xs[0]) else 1, xs)
        while np.asarray(xs[0]):
            xs[: len(op.body.outputs)] = enter(0, xs)
        return xs

    return run


def _work(graph: Graph) -> float:
    """Roughly the additions that `graph` costs. It is infinite if that is not known."""
    plain = tuple(step for step in graph.steps if not isinstance(step.op, Control))
    moved = sum(step.nbytes // step.dtype.itemsize + _WORK_OF_A_STEP for step in plain)
    inside = (_control_work(step.op) for step in graph.steps if isinstance(step.op, Control))
    return count_flops(graph, by_cost=True) + moved + sum(inside)


def _control_work(op: Control) -> float:
    each = max(map(_work, op.bodies))
    return (
        each if isinstance(op, Branch) else np.inf if op.trips is None else each * (op.trips or 1)
    )


def _may_run_long(op: Control) -> bool:
    if isinstance(op, Branch):
        return any(map(_has_long_loop, op.bodies))
    return _control_work(op) > _MOST_WORK


def _has_long_loop(graph: Graph) -> bool:
    return any(isinstance(step.op, Control) and _may_run_long(step.op) for step in graph.steps)
