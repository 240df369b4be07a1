"""Gives an interpreter graphs without the types that it lacks: float64, or complex numbers.

The runtime legalises each graph before the interpreter sees it. So every interpreter accepts the
same programs, and none needs code of its own for `float64=False`, the oracle least of all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpudsl.base.dtypes import F64, DType, is_complex, real_dtype
from gpudsl.base.errors import GPUError
from gpudsl.graph.graph import Graph, Path, with_bodies
from gpudsl.graph.primitives import Control, Input
from gpudsl.passes.capabilities import refuse_eigensolver
from gpudsl.passes.complex_numbers import has_complex, without_complex
from gpudsl.passes.float64 import Legalised, origins_at, refuse_float64, without_float64
from gpudsl.passes.float64_analysis import has_float64
from gpudsl.passes.parameters import hoist_parameters
from gpudsl.passes.undo import InPlaceGraph
from gpudsl.reports.cost import count_flops
from gpudsl.reports.plan import Plan, PlannedKernel
from gpudsl.runtime.interpreter import Executable, Interpreter, Prepacking, Queue, Queued, Timed

A = TypeVar("A")


def legal_graph(graph: Graph, interpreter: "Lacks") -> "LegalGraph | None":
    """`graph` in the types that an interpreter has, or None if it is so already.

    Raises:
        Unsupported: If it must have float64, blaming the step that brought that in.
    """
    lacks = interpreter._replace(
        float64=interpreter.float64 and any(map(has_float64, graph.steps)),
        complex_numbers=interpreter.complex_numbers and has_complex(graph),
    )
    return LegalGraph(graph, lacks) if lacks.float64 or lacks.complex_numbers else None


class Lacks(NamedTuple):
    """The name of an interpreter, and whether it lacks each kind of type."""

    name: str
    float64: bool
    complex_numbers: bool

    @staticmethod
    def of(interpreter: Interpreter) -> "Lacks":
        """What `interpreter` lacks."""
        return Lacks(interpreter.name, not interpreter.float64, not interpreter.complex_numbers)

    def check_data(self, dtype: DType) -> None:
        """Refuses an upload that needs float64."""
        if self.float64 and real_dtype(dtype) == F64:
            raise refuse_float64(self.name, dtype, is_option=True)

    def splits(self, dtype: DType) -> bool:
        """Whether the interpreter holds data of this type as a vector of its parts."""
        return self.complex_numbers and is_complex(dtype)


class LegalGraph:
    """A legalised graph, and the way from what is made of it back to the user's graph.

    Attributes:
        graph: What the interpreter is given.
        is_exact: Whether the user's graph gives the same results, since no packed data is demoted.
        stored: The dtype in which each output is kept.
    """

    def __init__(self, written: Graph, lacks: Lacks) -> None:
        self._written, self._legal = written, Legalised(written, {}, None)
        if lacks.float64:
            self._legal = without_float64(written, lacks.name, is_option=True)
        self.is_exact = not any(isinstance(x.op, Input) and x.op.packed for x in written.steps)
        graph = self._legal.graph
        self.stored = [dtype for _, dtype in graph.output_types]
        if lacks.complex_numbers:
            refuse_eigensolver(written)
            graph = without_complex(graph)
        self._rewritten, self._parameters = hoist_parameters(graph)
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

        is_unchanged = self.graph.output_types == self._written.output_types
        return legal._replace(
            run=lambda inputs, scalars: self._call(legal.run, inputs, scalars),
            dtypes=legal.dtypes or (None if is_unchanged else self.stored),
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
