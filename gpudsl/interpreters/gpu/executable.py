"""Packs a plan's launches as commands for a driver, and allocates the memory of each run."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import I64, U8, DType
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, KernelSource, PlannedLaunch
from gpudsl.compiler.plan.timing import Stopwatch
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Constant
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, Span
from gpudsl.interpreters.gpu.run import Run, UnboundCommand
from gpudsl.passes.bounds_checks import failure
from gpudsl.passes.float64 import without_float64
from gpudsl.runtime.interpreter import Executable, Queued, Timed


class Buffer(NamedTuple):
    """`size` elements on a device. An empty one has no memory."""

    memory: Any
    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return self.size * self.dtype.itemsize


def _dispatch(launch: PlannedLaunch, source: KernelSource, function: Any) -> UnboundCommand:
    constants, patches = bytearray(), []
    for index, size in source.fields:
        match launch.arguments[index]:
            case ir.SizeArgument(value):
                constants += (value % (1 << 8 * size)).to_bytes(size, "little")
            case ir.ScalarArgument(number):
                if isinstance(scalar := launch.scalars[number], Constant):
                    constants += scalar.bits.ljust(size, b"\0")
                else:
                    patches.append((len(constants), scalar))
                    constants += bytes(size)
    constants += bytes(-len(constants) % 8)
    slots = [launch.buffers[launch.arguments[k].number] for k in source.buffers]  # type: ignore[union-attr]
    label = f"{launch.emitter} kernel {launch.summary}"
    command = Dispatch(function, launch.tasks, launch.threads, (), bytes(constants), label)
    return UnboundCommand(command, slots, patches)


class GPUExecutable:
    """A linked plan. A run waits for the device only to read a condition or the fault.

    `functions` has the driver's function for each kernel's name. `float64` says whether the plan
    was made for a device that has that type.
    """

    def __init__(
        self,
        driver: Driver,
        graph: Graph,
        plan: ExecutionPlan,
        functions: dict[str, Any],
        *,
        float64: bool,
        debug: bool,
    ) -> None:
        self.steps, self.aliases = len(graph.steps), plan.aliases
        self._driver, self._debug = driver, debug
        self._graph, self._plan = graph, plan.without_text()
        self._scalars: Callable[[Sequence[np.generic]], Sequence[np.generic]] = list
        if not float64:
            self._scalars = without_float64(graph, driver.profile.arch).scalars
        self._outputs = [Buffer(None, x, math.prod(shape)) for shape, x in plan.outputs]
        self._launches, sources = [], {source.name: source for source in plan.kernels}
        for launch in plan.launches:
            if isinstance(kernel := launch.kernel, LibraryRoutine):
                slots = [launch.buffers[x] for x in kernel.buffers]
                self._launches.append(UnboundCommand(kernel, slots, []))
            else:
                self._launches.append(_dispatch(launch, sources[kernel], functions[kernel]))

    def executable(self, *, cached: bool) -> Executable:
        """What `Device.compile` gives."""
        dtypes = [output.dtype for output in self._outputs[: len(self._graph.outputs)]]
        scratch = self._plan.scratch_bytes
        return Executable(self.run, scratch, dtypes, self._timed, cached)

    def _timed(self, inputs: Sequence[Buffer], scalars: Sequence[np.generic]) -> Timed:
        watch = Stopwatch(self._plan)
        return self.run(inputs, scalars, watch), watch.times()

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[np.generic],
        watch: Stopwatch | None = None,
    ) -> list[Buffer]:
        """The outputs. With a `watch` it waits for each launch."""
        outputs, check = self.queue(inputs, scalars, watch)
        if check:
            check()
        return outputs

    def queue(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[np.generic],
        watch: Stopwatch | None = None,
    ) -> Queued:
        """Like `run`, but does not wait to learn whether an index was out of range."""
        driver, (starts, sizes, total) = self._driver, self._plan.workspace
        taken = {output: inputs[number] for number, output in self.aliases}
        outputs = [
            taken.get(k, x)
            if k in taken or not x.size
            else x._replace(memory=driver.allocate(x.nbytes))
            for k, x in enumerate(self._outputs)
        ]
        workspace = driver.allocate(total) if total else None
        spans = {
            Slot("temporary", number): Span(driver.allocate(1), 0, 1, written=True)
            if number in self._plan.flags  # The host reads only whole allocations.
            else Span(workspace, start, sizes[number], written=True)
            for number, start in starts.items()
        }
        spans |= {Slot("input", k): Span(x.memory, 0, x.nbytes) for k, x in enumerate(inputs)}
        for k, x in enumerate(outputs):
            spans[Slot("output", k)] = Span(x.memory, 0, x.nbytes, written=True)
        spans |= {Slot("temporary", x): spans[Slot("input", k)] for x, k in self._plan.borrowed}
        spans |= {Slot("temporary", x): spans[Slot("output", k)] for x, k in self._plan.returned}
        for number in self._plan.spares:
            memory = driver.allocate(sizes[number])
            spans[Slot("temporary", number)] = Span(memory, 0, sizes[number], written=True)
        bits = [scalar.tobytes() for scalar in self._scalars(scalars)]
        Run(driver, self._launches, spans, bits, watch, debug=self._debug).execute(self._plan.order)
        for number, k in self._plan.returned:
            outputs[k] = outputs[k]._replace(memory=spans[Slot("temporary", number)].memory)
        if len(outputs) > len(self._graph.outputs):
            return outputs[:-1], partial(self._check, outputs[-1])
        return outputs, None

    def _check(self, fault: Buffer) -> None:
        found = np.empty(2, I64)
        self._driver.read(fault.memory, found.view(U8))
        if found[0]:
            raise failure(self._plan.fault_sites, *found.tolist())
