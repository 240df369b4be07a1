"""Partitions a graph into XLA programs, most often one, and runs them in order.

XLA cannot be interrupted, and its compile time is superlinear. So a long graph is partitioned, and
a loop that may run for long is driven from Python, with a bounded number of trips in each call.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from gpudsl.base.dtypes import F32, I32
from gpudsl.base.errors import GPUError
from gpudsl.graph.graph import Graph, Step, TensorType, is_multi_result
from gpudsl.graph.primitives import Branch, Control, Input, Loop, Parameter, Result
from gpudsl.interpreters.jax.faults import Check, failure
from gpudsl.interpreters.jax.lowering import Lowering
from gpudsl.reports.cost import count_flops

# In one partition. On AVX-512, XLA took 3 s to compile a chain with 500 operands, and over 20 GB
# for one with 1,000.
_MOST_STEPS, _MOST_OPERANDS = 1000, 256
_MOST_WORK = 1 << 28  # In a loop that cannot be interrupted, counted in additions.
_WORK_OF_A_STEP = 100
_SECONDS_IN_A_CALL = 0.05  # The target that sets the number of trips in a call.
_AS_WRITTEN: dict[str, str | bool] = {
    "xla_disable_hlo_passes": "algsimp,simplify-fp-conversions",
    "xla_allow_excess_precision": False,
    # Without the simplifier before it, this library gives wrong minima of bytes.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_enable_fast_min_max": False,
}

_Run: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Partition:
    """One compiled XLA program. Given a loop, its last operand is the most trips to make."""

    def __init__(self, device: Any, work: Graph | Loop, *operands: TensorType) -> None:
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

        sharding = jax.sharding.make_single_device_sharding(device)  # type: ignore[no-untyped-call]
        kinds = [((), F32), *operands]
        kinds += [((), I32)] * isinstance(work, Loop)
        specs = [jax.ShapeDtypeStruct(*kind, sharding=sharding) for kind in kinds]  # type: ignore[no-untyped-call]
        self.compiled = jax.jit(gpudsl, out_shardings=sharding).lower(*specs).compile(_AS_WRITTEN)
        self.workspace_bytes = getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", 0)
        self._one = jax.device_put(np.float32(1), device)

    def __call__(self, xs: Sequence[Any]) -> list[Array]:
        results, fault = self.compiled(self._one, *xs)
        for result in results:
            result.block_until_ready()
        if fault is not None and (error := failure(self.checks, fault)):
            raise error
        return list(results)


def compiler(device: Any) -> Callable[..., Partition]:
    """Compiles for `device`. Equal partitions, as a long unrolled loop has, are compiled once."""
    return cache(partial(Partition, device))


class _Stage(NamedTuple):
    """A call that takes the values of the steps `reads`, and gives those of `writes`."""

    run: _Run
    reads: Sequence[int]
    writes: Sequence[int]
    step_ids: Sequence[int]  # Maps the step that an error names to its position in the graph.
    workspace_bytes: int


class PartitionedGraph:
    """A graph that is ready to run.

    Attributes:
        partitions: The XLA programs that it calls.
        workspace_bytes: Its peak memory, besides its inputs and outputs.
    """

    def __init__(self, graph: Graph, compile_partition: Callable[..., Partition]) -> None:
        self.partitions: list[Partition] = []
        self.steps = len(graph.steps)
        self._graph, self._compile = graph, compile_partition
        self._last_use = {x: user for user, step in enumerate(graph.steps) for x in step.operands}
        self._last_use.update(dict.fromkeys(graph.outputs, len(graph.steps)))
        ops = enumerate(step.op for step in graph.steps)
        self._arguments = {k: op for k, op in ops if isinstance(op, Input | Parameter)}
        self._stages = list(self._partition())
        last_reader = {x: stage for stage in self._stages for x in stage.reads}
        self._dead: list[set[int]] = []  # What nothing needs after each stage.
        self.workspace_bytes, live, outputs = 0, set[int](), set(graph.outputs)
        for stage in self._stages:
            live |= set(stage.writes) - outputs
            peak = sum(graph.steps[x].nbytes for x in live) + stage.workspace_bytes
            self.workspace_bytes = max(self.workspace_bytes, peak)
            self._dead.append({x for x in stage.reads if last_reader[x] is stage} - outputs)
            live -= self._dead[-1]

    def __call__(self, inputs: Sequence[Any], scalars: Sequence[Any] = ()) -> list[Any]:
        values: dict[int, Any] = {
            step_id: (inputs if isinstance(op, Input) else scalars)[op.index]
            for step_id, op in self._arguments.items()
        }
        for stage, dead in zip(self._stages, self._dead, strict=True):
            try:
                results = stage.run([values[step_id] for step_id in stage.reads])
            except GPUError as error:
                error._path = (stage.step_ids[error._path[0]], *error._path[1:])
                raise
            values.update(zip(stage.writes, results, strict=True))
            for step_id in dead:
                del values[step_id]
        return [values[step_id] for step_id in self._graph.outputs]

    def _partition(self) -> Iterator[_Stage]:
        steps = self._graph.steps
        pending: list[int] = []
        touched: set[int] = set()  # Those steps and their operands.
        results: dict[int, list[int]] = {}
        for step_id, step in enumerate(steps):
            if isinstance(step.op, Result):
                results.setdefault(step.operands[0], []).append(step_id)
        for step_id, step in enumerate(steps):
            if isinstance(step.op, Control) and _may_run_long(step.op):
                yield from self._straight_line(pending, step_id)
                yield self._host_driven(step_id, step.op, results.get(step_id, []))
                pending, touched = [], set()
            elif not isinstance(step.op, Input | Parameter | Result):
                pending += [step_id, *results.get(step_id, [])]
                touched.update((step_id, *results.get(step_id, []), *step.operands))
            if len(pending) >= _MOST_STEPS or len(touched) - len(pending) >= _MOST_OPERANDS:
                yield from self._straight_line(pending, step_id + 1)
                pending, touched = [], set()
        yield from self._straight_line(pending, len(steps))

    def _straight_line(self, positions: list[int], end: int) -> Iterator[_Stage]:
        """One call for the steps at `positions`, whose other users come at `end` or later."""
        if not positions:
            return
        steps, inside = self._graph.steps, set(positions)
        used = dict.fromkeys(x for step_id in positions for x in steps[step_id].operands)
        reads = [step_id for step_id in used if step_id not in inside]
        renumbered = {step_id: k for k, step_id in enumerate([*reads, *positions])}
        live_out = (step_id for step_id in positions if self._last_use.get(step_id, 0) >= end)
        writes = [step_id for step_id in live_out if not is_multi_result(steps[step_id].op)]
        substeps = [Step(Input(k), (), *steps[x].type) for k, x in enumerate(reads)]
        for step_id in positions:
            operands = tuple(renumbered[x] for x in steps[step_id].operands)
            substeps.append(steps[step_id]._replace(operands=operands))
        subgraph = Graph(tuple(substeps), tuple(renumbered[step_id] for step_id in writes))
        partition = self._compile(subgraph, *(steps[step_id].type for step_id in reads))
        self.partitions.append(partition)
        yield _Stage(partition, reads, writes, list(renumbered), partition.workspace_bytes)

    def _host_driven(self, step_id: int, op: Control, results: list[int]) -> _Stage:
        """The stage for a loop or a branch that is driven from Python."""
        steps, first = self._graph.steps, op.bodies[0]
        run: _Run
        if isinstance(op, Loop) and not _has_long_loop(first):
            partition = self._compile(op, *(steps[x].type for x in steps[step_id].operands))
            run, partitions, inner = _in_batches(partition), [partition], partition.workspace_bytes
        else:
            bodies = [PartitionedGraph(graph, self._compile) for graph in op.bodies]
            run = _step_by_step(op, bodies)
            partitions = [x for body in bodies for x in body.partitions]
            inner = max(body.workspace_bytes for body in bodies)
        self.partitions += partitions
        indices = [x.index for x in (steps[k].op for k in results) if type(x) is Result]

        def picked(xs: Sequence[Any]) -> list[Any]:
            return list(map(run(xs).__getitem__, indices))

        carried = sum(first.steps[x].nbytes for x in first.outputs)
        return _Stage(picked, steps[step_id].operands, results, [step_id], inner + carried)


def _in_batches(partition: Partition) -> _Run:
    def run(operands: Sequence[Any]) -> list[Any]:
        xs, trips = list(operands), 1
        while np.asarray(xs[0]):
            started = time.perf_counter()
            results = partition([*xs, np.int32(trips)])
            xs[: len(results)] = results
            growth = min(_SECONDS_IN_A_CALL / (time.perf_counter() - started + 1e-9), 64)
            trips = min(max(int(trips * growth), 1), 1 << 30)
        return xs

    return run


def _step_by_step(op: Control, bodies: Sequence[PartitionedGraph]) -> _Run:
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
    work = max(map(_work, op.bodies))
    if isinstance(op, Branch):
        return work
    return np.inf if op.trips is None else work * (op.trips or 1)


def _may_run_long(op: Control) -> bool:
    if isinstance(op, Branch):
        return any(map(_has_long_loop, op.bodies))
    return _control_work(op) > _MOST_WORK


def _has_long_loop(graph: Graph) -> bool:
    return any(isinstance(step.op, Control) and _may_run_long(step.op) for step in graph.steps)
