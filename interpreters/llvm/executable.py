"""Compiles a graph's kernels, and lays its launches out as a plan for the native runtime."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.compiler.cpu.schedule import cpu_schedule
from gpudsl.compiler.cross_check import disagreement
from gpudsl.compiler.fusion.draft import Launch
from gpudsl.compiler.loops import ir
from gpudsl.compiler.pipeline import Lowered, Policy, lower
from gpudsl.graph.cache import Cache
from gpudsl.graph.casting import Array
from gpudsl.graph.dtypes import U8
from gpudsl.graph.graph import Graph
from gpudsl.graph.plan import count_flops
from gpudsl.graph.primitives import Constant, Parameter

from . import native, runtime
from .buffers import POOL
from .machine import Machine
from .printer import ENTRY, print_routine

_LONG_FLOPS = 1 << 32  # A plan past this may take long enough for someone to press Ctrl-C.
_WORD = (1 << 64) - 1

# Machine code by its text, which holds no sizes. A kernel takes a few pages.
KERNELS: Cache[native.Library] = Cache(2048)


class Options(NamedTuple):
    """All that decides the plan for a graph."""

    machine: Machine
    threads: int
    fast_math: bool
    policy: Policy


def generate(graph: Graph, options: Options) -> tuple[Lowered[ir.Routine], list[str]]:
    """The launches for `graph`, and the text of each one's kernel."""
    schedule = cpu_schedule(options.machine.processor(options.threads), fast_math=options.fast_math)
    lowered = lower(graph, schedule, options.policy)
    routines = {id(routine): routine for _, routine in lowered.launches}
    texts = {key: print_routine(routine, options.machine) for key, routine in routines.items()}
    return lowered, [texts[id(routine)] for _, routine in lowered.launches]


def _load(text: str, machine: Machine, kernels: Cache[native.Library]) -> native.Library:
    return kernels.get(
        (machine, text), lambda: native.Library(native.object_code(text, machine), [ENTRY])
    )


class NativePlan:
    """A graph as one native call.

    The frame of a call holds the runtime's own slots, the workspace, the outputs, the scalars and
    then the inputs.
    """

    def __init__(self, graph: Graph, options: Options, kernels: Cache[native.Library]) -> None:
        lowered, texts = generate(graph, options)
        self.steps = len(graph.steps)
        self.workspace_bytes = lowered.workspace.size
        self._graph, self._checked = graph, lowered.checked
        self._outputs = [lowered.graph.steps[at][2:] for at in lowered.graph.outputs]
        self._threads = (
            options.threads if any(each.tasks > 1 for _, each in lowered.launches) else 1
        )
        self._is_long = count_flops(graph, by_cost=True) >= _LONG_FLOPS
        self._starts = lowered.workspace.starts
        self._first_scalar = runtime.FIRST_FREE_SLOT + 1 + len(self._outputs)
        self._first_input = self._first_scalar + sum(
            isinstance(each.op, Parameter) for each in graph.steps
        )

        self._libraries = {text: _load(text, options.machine, kernels) for text in set(texts)}
        words = [len(texts), max((len(each.arguments) for _, each in lowered.launches), default=0)]
        for (launch, routine), text in zip(lowered.launches, texts, strict=True):
            words += self._libraries[text][ENTRY], routine.tasks, len(routine.arguments)
            for argument in routine.arguments:
                words += self._locate(launch, argument)
        self._plan = array("Q", [word & _WORD for word in words])

    def _locate(self, launch: Launch, argument: ir.Argument) -> tuple[int, int]:
        """The slot of the frame, and what to add to it."""
        match argument:
            case ir.SizeArgument(value):
                return runtime.ZERO_SLOT, value
            case ir.ScalarArgument(number):
                scalar = launch.scalars[number]
                if isinstance(scalar, Constant):
                    return runtime.ZERO_SLOT, int.from_bytes(scalar.bits, "little")
                return self._first_scalar + scalar.index, 0
        kind, number = launch.buffers[argument.number]
        if kind == "temporary":
            return runtime.FIRST_FREE_SLOT, self._starts[number] + argument.start
        first = self._first_input if kind == "input" else runtime.FIRST_FREE_SLOT + 1
        return first + number, argument.start

    def __call__(self, inputs: Sequence[Array], scalars: Sequence[np.generic]) -> list[Array]:
        outputs = [POOL.empty(shape, dtype) for shape, dtype in self._outputs]
        workspace = POOL.empty((self.workspace_bytes,), U8) if self.workspace_bytes else None
        frame = array("Q", [0, 0, 0 if workspace is None else workspace.ctypes.data])
        frame.extend([each.ctypes.data for each in outputs])
        frame.extend([int.from_bytes(each.tobytes(), "little") for each in scalars])
        frame.extend([each.ctypes.data for each in inputs])
        runtime.run_plan(self._plan, frame, self._threads, is_long=self._is_long)
        for at in reversed(self._checked):
            if outputs.pop().any():
                raise disagreement(self._graph, at)
        return outputs
