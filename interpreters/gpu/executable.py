"""Compiles a graph's kernels in one build, and turns each run into commands for a driver."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.compiler.fusion.launches import Launch, Slot
from gpudsl.compiler.gpu.frame import Target
from gpudsl.compiler.gpu.library import LibraryRoutine
from gpudsl.compiler.gpu.schedule import Scheduled, gpu_schedule
from gpudsl.compiler.loops import ir
from gpudsl.compiler.pipeline import Lowered, Policy, lower
from gpudsl.graph.abilities import refuse_lacking
from gpudsl.graph.cache import Cache
from gpudsl.graph.checks import failure
from gpudsl.graph.dtypes import I64, U8, DType
from gpudsl.graph.graph import Graph
from gpudsl.graph.narrowing import without_float64
from gpudsl.graph.primitives import Constant

from .dialect import Dialect
from .driver import Dispatch, Driver, Span
from .printer import Printed, print_routine, source
from .run import Run, Unbound

# Each driver's kernels by name. An entry is empty until the build that it is part of has finished.
KERNELS: Cache[list[Any]] = Cache(2048)


class Options(NamedTuple):
    """All that decides the plan for a graph, besides the language."""

    target: Target
    policy: Policy


class Buffer(NamedTuple):
    """`size` elements on a device. An empty one has no memory."""

    memory: Any
    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        """How much memory that is."""
        return self.size * self.dtype.itemsize


class Generated(NamedTuple):
    """A graph as text.

    Attributes:
        graph: What the device computes, which differs from what was asked if it has no float64.
        scalars: That graph's parameters, from those of the graph as it was asked for.
        kernels: For each launch, unless it is a library's.
    """

    graph: Graph
    scalars: Callable[[Sequence[np.generic]], Sequence[np.generic]]
    lowered: Lowered[Scheduled]
    kernels: list[Printed | None]


def generate(graph: Graph, options: Options, dialect: Dialect, backend: str) -> Generated:
    """Schedules and prints `graph`. It needs no device."""
    refuse_lacking(graph, backend, dialect.abilities, debug=options.target.debug)
    narrowed = None if options.target.profile.float64 else without_float64(graph, backend)
    graph = graph if narrowed is None else narrowed.graph
    lowered = lower(graph, gpu_schedule(options.target), options.policy)
    routines = {id(each): each for _, each in lowered.launches if isinstance(each, ir.Routine)}
    printed = {key: print_routine(routine, dialect) for key, routine in routines.items()}
    kernels = [printed.get(id(routine)) for _, routine in lowered.launches]
    return Generated(graph, list if narrowed is None else narrowed.scalars, lowered, kernels)


def build(
    driver: Driver, generated: Generated, dialect: Dialect, kept: Cache[list[Any]], *, debug: bool
) -> dict[str, Any]:
    """The driver's function for each kernel's name. Those that are not `kept` share one build."""
    kernels = {each.name: each for each in generated.kernels if each}
    entries = {name: kept.get((driver, name, debug), list) for name in kernels}
    if missing := [name for name, entry in entries.items() if not entry]:
        text = source([kernels[name] for name in missing], dialect)
        for name, function in zip(missing, driver.build(text, missing, debug=debug), strict=True):
            entries[name][:] = [function]
    return {name: entry[0] for name, entry in entries.items()}


def _dispatch(launch: Launch, routine: ir.Routine, printed: Printed, function: Any) -> Unbound:
    constants, patches = bytearray(), []
    for at, size in printed.fields:
        match routine.arguments[at]:
            case ir.SizeArgument(value):
                constants += (value % (1 << 8 * size)).to_bytes(size, "little")
            case ir.ScalarArgument(number) if isinstance(x := launch.scalars[number], Constant):
                constants += x.bits.ljust(size, b"\0")
            case ir.ScalarArgument(number):
                patches.append((len(constants), launch.scalars[number].index))  # type: ignore[union-attr]
                constants += bytes(size)
    constants += bytes(-len(constants) % 8)
    slots = [launch.buffers[routine.arguments[at].number] for at in printed.buffers]  # type: ignore[union-attr]
    label = f"{routine.emitter} kernel {launch.kernel.summary()}"
    command = Dispatch(function, routine.tasks, routine.threads, (), bytes(constants), label)
    return Unbound(command, slots, patches)


class LaunchPlan:
    """A graph as commands. Calling it waits only for what decides a branch, a loop or a failure."""

    def __init__(
        self,
        driver: Driver,
        asked: Graph,
        generated: Generated,
        functions: dict[str, Any],
        *,
        debug: bool,
    ) -> None:
        graph, self._scalars, lowered, kernels = generated
        self.steps = len(graph.steps)
        self.dtypes = [graph.steps[at].dtype for at in graph.outputs]
        self.workspace = lowered.workspace
        self._driver, self._debug = driver, debug
        self._asked, self._order, self._flags = asked, lowered.order, lowered.flags
        self._outputs = [
            Buffer(None, dtype, math.prod(shape))
            for _, _, shape, dtype in (lowered.graph.steps[at] for at in lowered.graph.outputs)
        ]
        self._launches = []
        for (launch, routine), printed in zip(lowered.launches, kernels, strict=True):
            if isinstance(routine, LibraryRoutine):
                step = Unbound(routine, [launch.buffers[each] for each in routine.buffers], [])
            else:
                assert printed is not None
                step = _dispatch(launch, routine, printed, functions[printed.name])
            self._launches.append(step)

    def __call__(self, inputs: Sequence[Buffer], scalars: Sequence[np.generic]) -> list[Buffer]:
        driver, (starts, sizes, total) = self._driver, self.workspace
        outputs = [
            x._replace(memory=driver.allocate(x.nbytes)) if x.size else x for x in self._outputs
        ]
        workspace = driver.allocate(total) if total else None
        spans = {
            Slot("temporary", number): Span(driver.allocate(1), 0, 1, written=True)
            if number in self._flags  # The host reads only whole allocations.
            else Span(workspace, start, sizes[number], written=True)
            for number, start in starts.items()
        }
        spans |= {Slot("input", k): Span(x.memory, 0, x.nbytes) for k, x in enumerate(inputs)}
        spans |= {
            Slot("output", k): Span(x.memory, 0, x.nbytes, True) for k, x in enumerate(outputs)
        }
        bits = [each.tobytes() for each in self._scalars(scalars)]
        Run(driver, self._launches, spans, bits, debug=self._debug).all_of(self._order)
        if len(outputs) > len(self.dtypes):
            fault = np.empty(2, I64)
            driver.read(outputs.pop().memory, fault.view(U8))
            if fault[0]:
                raise failure(self._asked, *fault.tolist())
        return outputs
