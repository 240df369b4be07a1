"""One graph with its data, and the smaller ones that can be made of it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.errors import GPUError
from gpudsl.effects.program import GPU
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, Path, Step
from gpudsl.graph.node import Source
from gpudsl.runtime.connection import on_host, own_connection
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.observing import Event, observing
from gpudsl.testing.outcomes import oracle_part, run_all_on

LEAVES = p.Input | p.Parameter | p.Constant
SEVERAL = p.Control | p.Run


class Case:
    """`origins` says where each step is in the graph that the user's program ran."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        scalars: Sequence[np.generic],
        origins: Sequence[Path] | None = None,
    ) -> None:
        self.graph, self.inputs, self.scalars = graph, list(inputs), list(scalars)
        self.origins = origins or [(at,) for at in range(len(graph.steps))]

    def run(self, on: Interpreter) -> GPUResult[list[Array]]:
        """The outputs."""
        try:
            work = Frozen(self.graph, self.inputs, self.scalars, [])
            return GPUSuccess(own_connection(on, retry=True).fetch(work))
        except GPUError as error:
            return GPUFailed(error.with_traceback(None)._detached())

    @cached_property
    def values(self) -> list[Any]:
        """The oracle's value of each step, up to the first that fails."""
        values: list[Any] = []
        for at, step in enumerate(self.graph.steps):
            try:
                values.append(self.value_of(step, [values[each] for each in step.operands], at))
            except GPUError:
                break
        return values

    def value_of(self, step: Step, operands: list[Any], at: int = 0, **manner: Any) -> Any:
        """What the oracle makes of any operands."""
        how = oracle_part("scalars").Manner(**manner)
        return oracle_part("oracle").value_of(at, step, operands, self.inputs, self.scalars, how)

    def part(self, outputs: Sequence[int], given: Collection[int] = ()) -> Case:
        """What `outputs` need. Steps that are `given` become inputs, with the oracle's values."""
        needed, old = set(outputs), self.graph.steps
        for at in range(max(outputs), -1, -1):
            needed.update(old[at].operands if at in needed and at not in given else ())
        new = {at: position for position, at in enumerate(sorted(needed))}
        steps, inputs, scalars = [], list[Array](), list[np.generic]()
        for at in new:
            op, operands, shape, dtype = old[at]
            if at in given:
                op, operands = p.Input(len(inputs)), ()
                inputs.append(np.array(self.values[at], order="C"))
            elif isinstance(op, p.Input):
                inputs.append(self.inputs[op.index])
                op = p.Input(len(inputs) - 1, op.packed)
            elif isinstance(op, p.Parameter):
                scalars.append(self.scalars[op.index])
                op = p.Parameter(len(scalars) - 1)
            steps.append(Step(op, tuple(new[each] for each in operands), shape, dtype))
        graph = Graph(tuple(steps), tuple(new[at] for at in outputs))
        return Case(graph, inputs, scalars, [self.origins[at] for at in new])

    def within(self, at: int, number: int, operands: Sequence[Array]) -> Case:
        """A body of step `at`, on these operands."""
        op = self.graph.steps[at].op
        assert isinstance(op, p.Control)
        origins = [(*self.origins[at], number, k) for k in range(len(op.bodies[number].steps))]
        return Case(op.bodies[number], [np.array(x, order="C") for x in operands], (), origins)

    def passes(self, at: int) -> Iterator[Case]:
        """Each run of a body of the loop or the branch `at`, as the oracle makes them."""
        op, operands, _, _ = self.graph.steps[at]
        xs = [self.values[each] for each in operands]
        if isinstance(op, p.Branch):
            yield self.within(at, 0 if xs[0] else 1, xs)
        while isinstance(op, p.Loop) and xs[0]:
            yield (body := self.within(at, 0, xs))
            if len(body.values) < len(body.graph.steps):
                return
            xs[: len(op.body.outputs)] = [body.values[each] for each in op.body.outputs]

    def early_passes(self, count: int) -> Iterator[Case]:
        """The first few, of every loop and branch."""
        for at, step in enumerate(self.graph.steps):
            if isinstance(step.op, p.Control) and at <= len(self.values):
                yield from itertools.islice(self.passes(at), count)

    def operations(self) -> list[int]:
        """The steps that a user would count."""
        free = LEAVES | p.Result | p.Broadcast | p.Reshape | p.CheckIndex
        return [at for at, step in enumerate(self.graph.steps) if not isinstance(step.op, free)]


def launches_of(program: GPU[Any]) -> tuple[GPUResult[Any], list[tuple[Case, Frozen]]]:
    """The oracle's outcome, and each graph that it ran, with that graph's lines."""
    found = []

    def note(event: Event) -> None:
        if event.kind == "launch" and (work := event.work):
            inputs = [on_host(x, copy=False) if isinstance(x, Source) else x for x in work.inputs]
            lines = [each or event.where for each in work.lines]
            found.append(
                (Case(work.graph, inputs, work.scalars), work._replace(inputs=[], lines=lines))
            )

    with observing(note):
        return run_all_on(oracle_part().CPU(), program), found
