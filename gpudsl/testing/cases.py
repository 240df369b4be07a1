"""Runs a program on the oracle, and keeps each launch as a `Case`: a graph with its input data."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base import trees
from gpudsl.base.casting import Array
from gpudsl.base.errors import GPUError
from gpudsl.effects.evaluation import stored_arrays
from gpudsl.effects.outcomes import as_failure
from gpudsl.effects.program import GPU
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.effects.runloop import run
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, Path, Step, bodies_of
from gpudsl.graph.node import Source
from gpudsl.interpreters.cpu import CPU, oracle
from gpudsl.interpreters.cpu.scalars import Settings
from gpudsl.runtime.connection import shared_connection
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.observing import Event, observing
from gpudsl.runtime.regions import RegionPath, current_path, tracked
from gpudsl.runtime.residents import on_host
from gpudsl.runtime.session import redirected
from gpudsl.tensor.tensor import Tensor

LEAVES = p.Input | p.Parameter | p.Constant


class Case:
    """A graph and its arguments. `origins` says where each step is in the user's graph."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        scalars: Sequence[np.generic],
        origins: Sequence[Path] | None = None,
    ) -> None:
        self.graph, self.inputs, self.scalars = graph, list(inputs), list(scalars)
        self.origins = origins or [(k,) for k in range(len(graph.steps))]

    def run(self, on: Interpreter) -> GPUResult[list[Array]]:
        """The graph's outputs on an interpreter."""
        try:
            work = Frozen(self.graph, self.inputs, self.scalars, [])
            return GPUSuccess(shared_connection(on).fetch(work))
        except GPUError as error:
            return GPUFailed(as_failure(error, None))

    @cached_property
    def values(self) -> list[Any]:
        """The oracle's value of each step, up to the first that fails."""
        values: list[Any] = []
        for step_id, step in enumerate(self.graph.steps):
            try:
                values.append(self.value_of(step, [values[k] for k in step.operands], step_id))
            except GPUError:
                break
        return values

    def value_of(self, step: Step, operands: list[Any], step_id: int = 0, **options: Any) -> Any:
        """The oracle's value of `step` for these operands. `options` are those of `Settings`."""
        settings = Settings(**options)
        return oracle.value_of(step_id, step, operands, self.inputs, self.scalars, settings)

    def sliced(self, outputs: Sequence[int], cuts: Collection[int] = ()) -> Case:
        """The backward slice of `outputs`. Steps in `cuts` become inputs, with oracle values."""
        needed, old = set(outputs), self.graph.steps
        for step_id in range(max(outputs), -1, -1):
            if step_id in needed and step_id not in cuts:
                needed.update(old[step_id].operands)
        new = {step_id: position for position, step_id in enumerate(sorted(needed))}
        steps, inputs, scalars = [], list[Array](), list[np.generic]()
        for step_id in new:
            op, operands, shape, dtype = old[step_id]
            if step_id in cuts:
                op, operands = p.Input(len(inputs)), ()
                inputs.append(np.array(self.values[step_id], order="C"))
            elif isinstance(op, p.Input):
                inputs.append(self.inputs[op.index])
                op = p.Input(len(inputs) - 1, op.packed)
            elif isinstance(op, p.Parameter):
                scalars.append(self.scalars[op.index])
                op = p.Parameter(len(scalars) - 1)
            steps.append(Step(op, tuple(new[k] for k in operands), shape, dtype))
        graph = Graph(tuple(steps), tuple(new[step_id] for step_id in outputs))
        return Case(graph, inputs, scalars, [self.origins[step_id] for step_id in new])

    def body(self, step_id: int, body_index: int, operands: Sequence[Array]) -> Case:
        """One body of the loop or branch at `step_id`, with `operands` as its inputs."""
        body = bodies_of(self.graph.steps[step_id].op)[body_index]
        origins = [(*self.origins[step_id], body_index, k) for k in range(len(body.steps))]
        return Case(body, [np.array(x, order="C") for x in operands], (), origins)

    def iterations(self, step_id: int) -> Iterator[Case]:
        """Each iteration of a loop, or the taken side of a branch, with the oracle's values."""
        op, operands, _, _ = self.graph.steps[step_id]
        values = [self.values[k] for k in operands]
        if isinstance(op, p.Call):
            yield self.body(step_id, 0, values)
        if isinstance(op, p.Branch):
            yield self.body(step_id, 0 if values[0] else 1, values)
        while isinstance(op, p.Loop) and values[0]:
            yield (body := self.body(step_id, 0, values))
            if len(body.values) < len(body.graph.steps):
                return
            values[: len(op.body.outputs)] = [body.values[k] for k in op.body.outputs]

    def first_iterations(self, count: int) -> Iterator[Case]:
        """The first `count` of the `iterations` of each loop and branch."""
        for step_id, step in enumerate(self.graph.steps):
            if isinstance(step.op, p.Control) and step_id <= len(self.values):
                yield from itertools.islice(self.iterations(step_id), count)

    def operations(self) -> list[int]:
        """The ids of the steps that a user would call operations."""
        free = LEAVES | p.Result | p.Broadcast | p.Reshape | p.CheckIndex
        return [k for k, step in enumerate(self.graph.steps) if not isinstance(step.op, free)]


def downloaded(result: GPUResult[Any]) -> GPUResult[Any]:
    """`result` with an array for each of its tensors."""
    try:
        arrays = stored_arrays(trees.leaves_in(result, Tensor))
    except GPUError as error:
        return GPUFailed(error._detached())
    return GPUSuccess(trees.replace(result.unwrap(), arrays, np.copy)) if arrays else result


class Launch(NamedTuple):
    """A graph that the oracle ran, with its lines in `work`, and the region that it ran in."""

    case: Case
    work: Frozen
    region: RegionPath


def run_all_on(
    oracle: Interpreter, program: GPU[Any], expired: Set[RegionPath] | None = None
) -> GPUResult[Any]:
    """Runs all of `program` on `oracle`, whatever targets it names.

    Given the timeouts that have `expired` in another run, those alone expire, and at once.
    """
    with redirected(lambda _: oracle), tracked(expired):
        return downloaded(run(program, oracle))


def launches_of(
    program: GPU[Any], expired: Set[RegionPath] | None = None
) -> tuple[GPUResult[Any], list[Launch]]:
    """Runs `program` on the oracle. Gives the outcome, and each graph launched, as it ended."""
    launches = []

    def record(event: Event) -> None:
        if event.kind == "launch" and (work := event.work):
            inputs = [on_host(x, copy=False) if isinstance(x, Source) else x for x in work.inputs]
            lines = [line or event.where for line in work.lines]
            case = Case(work.graph, inputs, work.scalars)
            launches.append(Launch(case, work._replace(inputs=[], lines=lines), current_path()))

    with observing(record):
        return run_all_on(CPU(), program, expired), launches
