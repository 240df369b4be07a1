"""Links a plan to a driver, so that a run has only to allocate its memory and submit batches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import I64, U8, DType
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import Counter
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, KernelSource, PlannedLaunch
from gpudsl.compiler.plan.memory import split, stack_bytes
from gpudsl.compiler.plan.timing import Stopwatch
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Constant, Input
from gpudsl.interpreters.gpu.batches import Batch, Batcher, deepest
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, Field, Prepared, Template
from gpudsl.interpreters.gpu.places import Places
from gpudsl.interpreters.gpu.run import Run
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


_new_buffer = partial(tuple.__new__, Buffer)  # Unlike `Buffer._make`, it runs no Python.
_memory_of = itemgetter(0)


def _dispatch(
    launch: PlannedLaunch, source: KernelSource, function: Any, places: Places, counters: int
) -> Template:
    """A run's numbers are so many loop `counters`, and then its scalars."""
    constants, fields = bytearray(), []
    for index, size in source.fields:
        match launch.arguments[index]:
            case ir.SizeArgument(value):
                constants += (value % (1 << 8 * size)).to_bytes(size, "little")
            case ir.ScalarArgument(number):
                if isinstance(scalar := launch.scalars[number], Constant):
                    constants += scalar.bits.ljust(size, b"\0")
                else:
                    which = scalar.depth if isinstance(scalar, Counter) else counters + scalar.index
                    fields.append(Field(len(constants), size, which))
                    constants += bytes(size)
    constants += bytes(-len(constants) % 8)
    slots = [launch.buffers[launch.arguments[k].number] for k in source.buffers]  # type: ignore[union-attr]
    label = f"{launch.emitter} kernel {launch.summary}"
    command = Dispatch(function, launch.tasks, launch.threads, (), bytes(constants), label)
    return Template(command, [places.regions[slot] for slot in slots], fields)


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
        self._plan, self._can_fail = plan.without_text(), len(plan.outputs) > len(graph.outputs)
        self._narrowed: Callable[[Sequence[np.generic]], Sequence[np.generic]] | None = None
        if not float64:
            narrowed = without_float64(graph, driver.profile.arch)
            graph, self._narrowed = narrowed.graph, narrowed.scalars
        self._dtypes = [dtype for _, dtype in plan.outputs]
        self._sizes = [math.prod(shape) for shape, _ in plan.outputs]
        workspace = split(plan, driver.profile.alignment, driver.largest_allocation)
        self._scratch_bytes = plan.scratch_bytes - plan.workspace.size
        self._scratch_bytes += sum(x.size for x in workspace) + stack_bytes(plan, driver.profile)
        self._places = places = Places(
            plan,
            workspace,
            {step.op.index: step.nbytes for step in graph.steps if isinstance(step.op, Input)},
            [math.prod(shape) * dtype.itemsize for shape, dtype in plan.outputs],
        )
        self._counters = [0] * (depth := deepest(plan.order))
        templates, sources = [], {source.name: source for source in plan.kernels}
        for launch in plan.launches:
            if isinstance(kernel := launch.kernel, LibraryRoutine):
                regions = [places.regions[launch.buffers[x]] for x in kernel.buffers]
                templates.append([Template(gemm, regions) for gemm in kernel.calls])
            else:
                function = functions[kernel]
                templates.append([_dispatch(launch, sources[kernel], function, places, depth)])
        self._steps = Batcher(driver, templates, places).steps(plan.order)
        self._straight: Prepared | None = None  # Submits the whole plan.
        match self._steps:
            case [Batch(moves=moves, prepared=prepared)] if not (moves or debug):
                self._straight = prepared

    def executable(self, *, cached: bool) -> Executable:
        """What `Device.compile` gives."""
        dtypes = self._dtypes[:-1] if self._can_fail else self._dtypes
        return Executable(self.run, self._scratch_bytes, dtypes, self._timed, cached)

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
        # Every call comes this way, so it maps built-in functions, which cost no Python frames.
        places, driver = self._places, self._driver
        sources = [None, *driver.allocate_each(places.sizes), *map(_memory_of, inputs)]
        memories, numbers = list(map(sources.__getitem__, places.sources)), self._counters.copy()
        for scalar in self._narrowed(scalars) if self._narrowed else scalars:
            numbers.append(int.from_bytes(scalar.tobytes(), "little"))
        if self._straight and not watch:
            self._straight(memories, places.starts, numbers)
        else:
            Run(driver, places, memories, numbers, watch, self._debug).execute(self._steps)
        ends = map(memories.__getitem__, places.outputs)
        outputs = list(map(_new_buffer, zip(ends, self._dtypes, self._sizes, strict=True)))
        if self._can_fail:
            return outputs[:-1], partial(self._check, outputs[-1])
        return outputs, None

    def _check(self, fault: Buffer) -> None:
        found = np.empty(2, I64)
        self._driver.read(fault.memory, found.view(U8))
        if found[0]:
            raise failure(self._plan.fault_sites, *found.tolist())
