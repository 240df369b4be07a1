"""The option `float64=False`: gives any interpreter the graphs that one with no float64 would run.

The runtime legalises each graph before the interpreter sees it. So every interpreter accepts the
same programs, and none has code of its own for this, the oracle least of all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gpudsl.base.errors import GPUError, Unsupported
from gpudsl.graph.graph import Graph, Path, with_bodies
from gpudsl.graph.primitives import Control, Input
from gpudsl.passes.float64 import origins_at, refuse_float64, without_float64
from gpudsl.passes.float64_analysis import has_float64
from gpudsl.passes.parameters import hoist_parameters
from gpudsl.passes.undo import InPlaceGraph
from gpudsl.reports.cost import count_flops
from gpudsl.reports.plan import Plan, PlannedKernel
from gpudsl.runtime.interpreter import Executable, Prepacking, Queue, Queued, Timed

A = TypeVar("A")


def legal_graph(graph: Graph, backend: str) -> "LegalGraph | None":
    """`graph` with no float64, or None if it has none. Raises `Unsupported` if it must have."""
    return LegalGraph(graph, backend) if any(map(has_float64, graph.steps)) else None


def refuse_data(backend: str) -> Unsupported:
    """The failure for an upload of float64."""
    return refuse_float64(backend, is_option=True)


class LegalGraph:
    """A graph with no float64, and the way from what is made of it back to the user's graph.

    Attributes:
        graph: What the interpreter is given.
        is_exact: Whether the user's graph gives the same results, since no packed data is demoted.

    Raises:
        Unsupported: Blaming the step that brought float64 in.
    """

    def __init__(self, written: Graph, backend: str) -> None:
        self._written, self._legal = written, without_float64(written, backend, is_option=True)
        self.is_exact = not any(isinstance(x.op, Input) and x.op.packed for x in written.steps)
        self._rewritten, self._parameters = hoist_parameters(self._legal.graph)
        self.graph = graph = _without_origins(self._rewritten)
        if isinstance(written, InPlaceGraph):
            self.graph = InPlaceGraph(graph.steps, graph.outputs, written.aliases)

    def blaming(self, action: Callable[..., A], *args: Any) -> A:
        """Calls `action`. If that blames a step of `graph`, the user's step is blamed instead."""
        try:
            return action(*args)
        except GPUError as error:
            error._path = min(self._origins([error._path]), default=())
            raise

    def executable(self, legal: Executable) -> Executable:
        """What `graph` compiled to, as if the user's graph had."""

        def timed(inputs: Sequence[Any], scalars: Sequence[np.generic]) -> Timed:
            assert legal.timed
            outputs, times = self._call(legal.timed, inputs, scalars)
            return outputs, [x._replace(steps=self._origins(x.steps)) for x in times]

        stored = [dtype for _, dtype in self.graph.output_types]
        is_demoted = self.graph.output_types != self._written.output_types
        return legal._replace(
            run=lambda inputs, scalars: self._call(legal.run, inputs, scalars),
            dtypes=legal.dtypes or (stored if is_demoted else None),
            timed=legal.timed and timed,
        )

    def queue(self, legal: Queue) -> Queue:
        """Like `executable`, for a run that does not wait."""

        def queue(inputs: Sequence[Any], scalars: Sequence[np.generic]) -> Queued:
            outputs, check = self._call(legal, inputs, scalars)
            return outputs, check and (lambda: self.blaming(check))

        return queue

    def prepacking(self, legal: Prepacking) -> Prepacking:
        """Like `executable`, for a run that is given packed inputs."""
        return legal._replace(given=lambda buffers: self.executable(legal.given(buffers)))

    def plan(self, legal: Plan) -> Plan:
        """The plan for `graph`, in terms of the user's steps."""

        def kernel(x: PlannedKernel) -> PlannedKernel:
            copy = x.copy and replace(x.copy, steps=self._origins(x.copy.steps))
            return replace(x, steps=self._origins(x.steps), copy=copy)

        kernels = tuple(map(kernel, legal.kernels))
        return replace(legal, kernels=kernels, flops=count_flops(self._written))

    def _call(
        self, run: Callable[..., A], inputs: Sequence[Any], scalars: Sequence[np.generic]
    ) -> A:
        computed = self._legal.scalars(scalars)
        return self.blaming(run, inputs, [computed[k] for k in self._parameters])

    def _origins(self, paths: Sequence[Path]) -> tuple[Path, ...]:
        found = (x for path in paths for x in sorted(origins_at(self._rewritten, path)))
        return tuple(dict.fromkeys(found))


def _without_origins(graph: Graph) -> Graph:
    """Equal graphs share a plan whatever their origins, so a plan must not name those."""
    steps = (
        x._replace(op=with_bodies(x.op, [_without_origins(body) for body in x.op.bodies]))
        if isinstance(x.op, Control)
        else x
        for x in graph.steps
    )
    return Graph(tuple(steps), graph.outputs)
