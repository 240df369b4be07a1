"""`Runner`: compiles graphs for one open device, caches them, and runs them on its buffers."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.dtypes import DType, is_complex
from gpudsl.base.errors import GPUError, KernelFailed
from gpudsl.base.idle_memory import with_room
from gpudsl.base.shutdown import before_exit
from gpudsl.base.single_flight import single_flight
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Aliases, Graph, Shape
from gpudsl.graph.primitives import Loop, Run
from gpudsl.passes.undo import InPlaceGraph
from gpudsl.runtime.deferred import DeferredChecks
from gpudsl.runtime.failures import Blame, guarded, typed
from gpudsl.runtime.in_place import UpdateCache
from gpudsl.runtime.interpreter import Device, Executable, Interpreter, Prepacking, Queue
from gpudsl.runtime.legalising import Lacks, legal_graph
from gpudsl.runtime.memory import Allocation, MemoryTracker
from gpudsl.runtime.observing import OBSERVERS, Event, report, wants_kernel_times

_BUFFER = attrgetter("buffer")


class Output(NamedTuple):
    """The type of a graph's output, and the dtype in which the device stores it."""

    shape: Shape
    dtype: DType
    stored: DType
    nbytes: int


class Compiled(NamedTuple):
    """An executable, with all that a run needs to know of its graph."""

    executable: Executable
    outputs: list[Output]
    sizes: list[int]  # What each output allocates, and then the workspace.
    steps: int
    aliases: Aliases
    prepacking: Prepacking | None
    queue: Queue | None
    trusts_inputs: bool  # Whether garbage in its inputs could make it hang, or print.
    is_plain: bool  # Whether our compiler made it, and it neither updates a tensor nor packs one.


class Runner:
    """The compiled graphs of one open device.

    Attributes:
        compiled: Those that are ready, by graph.
        updates: What is known of their updates, if the device can make those in place.
    """

    def __init__(self, interpreter: Interpreter, device: Device, memory: MemoryTracker) -> None:
        self._name, self._device, self._memory = interpreter.name, device, memory
        self._running = f"running on {self._name}"
        self._interpreter = weakref.ref(interpreter)
        self._caching, self._adapt = interpreter.cache, interpreter._graph_adapter()
        self._lacks = Lacks.of(interpreter)
        self.compiled: Cache[Compiled] = compiled_graphs(lambda compiled: compiled.steps)
        self.updates = UpdateCache() if device._updates_in_place else None
        self._rejected: Cache[tuple[int, GPUError]] = compiled_graphs(lambda known: known[0])

    def prepare(self, work: Frozen) -> Compiled:
        """The graph of `work`, compiled."""
        if not OBSERVERS.get() and (compiled := self.compiled.find(work.graph)):
            return compiled
        with report("compile", self._name, work=work) as event, Blame(work):
            if event:
                event.interpreter = self._interpreter()
            with single_flight((self, work.graph)):
                compiled = self.compiled.find(work.graph)
                is_known = compiled is not None
                if compiled is None:
                    compiled = self._compile_unless_rejected(work.graph)
                    if self._caching:
                        self.compiled.put(work.graph, compiled)
            if event:
                event.hit = is_known or compiled.executable.cached
        return compiled

    def run(
        self,
        work: Frozen,
        held: Sequence[Allocation],
        compiled: Compiled | None = None,
        deferred: DeferredChecks | None = None,
    ) -> list[Allocation]:
        """The outputs for the inputs `held`. Their bounds check may be left in `deferred`."""
        compiled = compiled or self.prepare(work)
        if not OBSERVERS.get():
            return self.execute(work, held, compiled, deferred)
        with report("launch", self._name, sum(compiled.sizes), work) as event:
            return self.execute(work, held, compiled, None, event)

    def execute(
        self,
        work: Frozen,
        held: Sequence[Allocation],
        compiled: Compiled,
        deferred: DeferredChecks | None,
        event: Event | None = None,
    ) -> list[Allocation]:
        """Like `run`, but it tells no observer."""
        executable, _, sizes, _, aliases, _, queue, _, _ = compiled
        timed = executable.timed if event and wants_kernel_times() else None
        action, check = timed or queue or executable.run, None
        # Every call comes this way, so it does the work of `guarded` itself.
        try:
            outputs = self._memory.reserve(sizes)
            _workspace, inputs = outputs.pop(), list(map(_BUFFER, held))
            if aliases:  # An overwrite must not be tried again.
                buffers: Any = before_exit(action, inputs, work.scalars)
            else:
                buffers = before_exit(with_room, action, inputs, work.scalars)
            if event and timed:
                buffers, event.kernels = buffers[0], tuple(buffers[1])
            elif queue:
                buffers, check = buffers
            if len(buffers) != len(outputs):
                raise KernelFailed(f"{self._name} gave {len(buffers)} outputs for {len(outputs)}")
        except Exception as error:
            with Blame(work):
                raise typed(KernelFailed, self._running, error) from None
        if check:
            read = partial(_check, check, self._running, Frozen(work.graph, [], [], work.lines))
            if deferred:
                deferred.add(read)
            else:
                read()
        for number, buffer in enumerate(buffers):
            outputs[number].buffer = buffer
        for number, output in aliases:
            outputs[output] = held[number]
        return outputs

    def _compile_unless_rejected(self, graph: Graph) -> Compiled:
        """A vendor's compiler that has rejected a graph would take as long to do so again."""
        if (known := self._rejected.find(graph)) is not None:
            raise known[1]._detached()
        try:
            return self._compile(graph)
        except GPUError as error:
            if error._is_rejection and self._caching:
                repeat = error._relocated()
                repeat._is_repeat = True
                self._rejected.put(graph, (len(graph.steps), repeat))
            raise

    def _compile(self, graph: Graph) -> Compiled:
        legal = legal_graph(graph, self._lacks)
        if legal is None or (legal.is_exact and self._device._is_prebuilt(graph)):
            return self._compile_as_given(graph)
        compiled = legal.blaming(self._compile_as_given, legal.graph)
        pairs = zip(compiled.outputs, (graph.steps[k] for k in graph.outputs), strict=True)
        return compiled._replace(
            executable=legal.executable(compiled.executable),
            outputs=[
                Output(*step.type, to if is_complex(to) else x.stored, step.nbytes)
                for (x, step), to in zip(pairs, legal.stored, strict=True)
            ],
            prepacking=compiled.prepacking and legal.prepacking(compiled.prepacking),
            queue=compiled.queue and legal.queue(compiled.queue),
            is_plain=compiled.is_plain and not (self.updates and self.updates.updates(graph)),
        )

    def _compile_as_given(self, graph: Graph) -> Compiled:
        graph, what = self._adapt(graph), f"compiling for {self._name}"
        if isinstance(graph, InPlaceGraph):
            executable, aliases = guarded(KernelFailed, what, self._device._compile_in_place, graph)
        else:
            executable, aliases = guarded(KernelFailed, what, self._device.compile, graph), ()
        outputs = [graph.steps[k] for k in graph.outputs]
        stored = list(executable.dtypes or [step.dtype for step in outputs])
        if len(stored) != len(outputs):
            raise KernelFailed(f"{self._name} gave {len(stored)} dtypes for {len(outputs)} outputs")
        sizes = [math.prod(step.shape) * stored[k].itemsize for k, step in enumerate(outputs)]
        for _, output in aliases:
            sizes[output] = 0
        sizes.append(executable.workspace_bytes)
        # Under a limit, packed copies could take the room that a later call needs.
        prepacking = self._device._prepacking(executable) if self._memory.limit is None else None
        results = [
            Output(x.shape, x.dtype, to, x.nbytes) for x, to in zip(outputs, stored, strict=True)
        ]
        queue = self._device._queueing(executable)
        is_plain = bool(self.updates and not (prepacking or self.updates.updates(graph)))
        rest = aliases, prepacking, queue, _trusts_inputs(graph), is_plain
        return Compiled(executable, results, sizes, len(graph.steps), *rest)


def _trusts_inputs(graph: Graph) -> bool:
    if graph.op_types.isdisjoint((Run, Loop)):
        return False
    ops = (step.op for _, step, _ in graph.nested(calls=True))
    return any(isinstance(x, Run) or (isinstance(x, Loop) and x.trips is None) for x in ops)


def _check(check: Callable[[], None], what: str, work: Frozen) -> None:
    with Blame(work):
        guarded(KernelFailed, what, check)
