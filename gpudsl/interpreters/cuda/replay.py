"""Runs a batch of commands: at first launch by launch, and as CUDA graphs once it is used again."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, repeat
from operator import add
from typing import Any, TypeAlias

from gpudsl.base.errors import KernelFailed, Other, OutOfMemory
from gpudsl.compiler.lower.library_calls import Job
from gpudsl.compiler.plan.memory import FREE_STACK_BYTES
from gpudsl.compiler.schedule.gpu.library import Gemm
from gpudsl.interpreters.cuda import graphs
from gpudsl.interpreters.cuda.blas import Blas, Product
from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.hazards import Hazards
from gpudsl.interpreters.cuda.kernels import Kernels
from gpudsl.interpreters.cuda.modules import Function
from gpudsl.interpreters.cuda.solvers import Solution, Solvers
from gpudsl.interpreters.cuda.status import KERNEL_FAULTS, NO_MEMORY, CallError
from gpudsl.interpreters.cuda.streams import Stream
from gpudsl.interpreters.gpu.driver import Prepared, Template

# A replay is two calls, and runs two small kernels of its own. Fewer launches would gain nothing.
LEAST_IN_GRAPH = 5
# In all the batches that a device keeps packed or as graphs. A node takes a few kilobytes.
MOST_KEPT = 16 << 10

_Step: TypeAlias = Kernels | Product | Solution | graphs.Graph


class Replayer:
    """What the batches of one context share. The context must be current and locked.

    Args:
        cublas: The library, if it is installed.
        build: Compiles a source, and gives the kernels named.
        solvers: cuSOLVER and cuFFT, if they are installed.
    """

    def __init__(
        self,
        context: Context,
        hazards: Hazards,
        cublas: Any,
        build: Callable[[str, Sequence[str]], list[Function]],
        solvers: Solvers | None,
    ) -> None:
        self._solvers = solvers
        self.context, self.hazards, self._build = context, hazards, build
        self._blas: defaultdict[Stream, Blas] = defaultdict(partial(Blas, cublas))
        self._helpers: list[Function] | None = None  # Empty where graphs cannot be used.
        # The launches of each large batch that has its steps, least recently used first.
        self.kept: OrderedDict[weakref.ref[_Packed], int] = OrderedDict()

    def prepare(self, templates: Callable[[], Iterable[Template]], places: int) -> Prepared:
        """A function that submits a batch. It needs neither the context nor its lock."""
        launch = _Replay(self, templates, places).launch
        return partial(self.context.call, KernelFailed, "launching", launch)

    def pack(self, stream: Stream, templates: Iterable[Template], places: int) -> list[_Step]:
        """Steps that make one call for each command."""
        steps: list[_Step] = []
        for kind, group in groupby(templates, lambda x: type(x.command)):
            if kind is Job:
                steps += [Solution(self._solvers, x.command, x.regions) for x in group]  # type: ignore[arg-type]
            elif kind is Gemm:
                blas = self._blas[stream]
                steps += [Product(blas, x.command, x.regions) for x in group]  # type: ignore[arg-type]
            else:
                steps.append(Kernels(self.context, stream, list(group), places))
        return steps

    def as_graph(self, stream: Stream, step: _Step) -> _Step:
        """`step` as a graph, if it is worth one and one can be made."""
        if not isinstance(step, Kernels) or len(step.packed) < LEAST_IN_GRAPH:
            return step
        # A launch of its own lets the driver grow the stack again, after it has been shrunk.
        if any(x.command.function.stack_bytes > FREE_STACK_BYTES for x in step.packed):
            return step
        try:
            if self._helpers is None:
                self._helpers = self._load_helpers(stream)
            if not self._helpers:
                return step
            self.context.collect()
            return graphs.Graph(self.context, stream, step, self._helpers)
        except (MemoryError, OutOfMemory):
            return step
        except CallError as error:
            if error.status in KERNEL_FAULTS:
                raise
            return step

    def _load_helpers(self, stream: Stream) -> list[Function]:
        """Nothing if the driver refuses. It raises what may pass, such as a lack of memory."""
        context = self.context
        if context.check(context.api.cuDriverGetVersion()) < graphs.FIRST_VERSION:
            return []
        try:
            helpers = self._build(graphs.SOURCE, graphs.NAMES)
            return helpers if graphs.updates_work(context, stream, helpers) else []
        except (KernelFailed, Other):  # An NVRTC that is older than the driver.
            return []
        except CallError as error:
            if error.status == NO_MEMORY or error.status in KERNEL_FAULTS:
                raise
            return []

    def keep(self, packed: "_Packed", launches: int) -> weakref.ref["_Packed"]:
        """Counts a batch, and gives its key in `kept`. The oldest ones make room for it."""
        self.kept.pop(key := weakref.ref(packed), None)
        self.evict(MOST_KEPT - launches)
        self.kept[key] = launches
        return key

    def evict(self, room: int) -> None:
        """Takes the steps from batches, until at most `room` launches are kept."""
        for key in [key for key in self.kept if key() is None]:
            del self.kept[key]
        total = sum(self.kept.values())
        for key in list(self.kept):
            if total <= room:
                break
            if packed := key():
                packed.forget()
            total -= self.kept.pop(key)


class _Packed:
    """A batch's steps for one stream, and its key in `Replayer.kept`."""

    def __init__(self) -> None:
        self.steps: list[_Step] | None = None
        self.key: weakref.ref[_Packed] | None = None
        self.runs, self.runs_before_graphs = 0, 1

    def forget(self) -> None:
        """Drops the steps. Graphs then take twice as many runs to earn, so that none thrashes."""
        self.steps = self.key = None
        self.runs_before_graphs *= 2


class _Replay:
    """A batch. Each stream has steps of its own, since the launches of a graph never overlap."""

    def __init__(
        self, replayer: Replayer, templates: Callable[[], Iterable[Template]], places: int
    ) -> None:
        self._replayer, self._templates, self._places = replayer, templates, places
        self._packed: defaultdict[Stream, _Packed] = defaultdict(_Packed)
        self._accesses: list[tuple[int, bool]] = []  # Each place in use, and whether it is written.

    def launch(
        self, stream: Stream, memories: Sequence[Any], starts: Sequence[int], numbers: Sequence[int]
    ) -> None:
        """Submits its commands, as a `Prepared` does."""
        addresses = map(getattr, memories, repeat("ptr"), repeat(0))  # An empty one is None.
        words, replayer = [*map(add, addresses, starts), *numbers], self._replayer
        with replayer.context._lock:
            packed = self._packed[stream]
            if (steps := packed.steps) is None:
                steps = self._pack(stream, packed)
            elif packed.key:
                replayer.kept.move_to_end(packed.key)
                if packed.runs == packed.runs_before_graphs:
                    steps = [replayer.as_graph(stream, step) for step in steps]
            packed.runs += 1
            packed.steps = None  # A signal handler that runs this batch meanwhile packs its own.
            replayer.hazards.submit(stream, memories, self._accesses, steps, words)
            packed.steps = steps

    def _pack(self, stream: Stream, packed: _Packed) -> list[_Step]:
        templates = list(self._templates())
        regions = [x for template in templates for x in template.regions if x.nbytes]
        written = {x.place for x in regions if x.written}
        self._accesses = [(place, place in written) for place in {x.place for x in regions}]
        steps, packed.runs = self._replayer.pack(stream, templates, self._places), 0
        if len(templates) >= LEAST_IN_GRAPH:
            packed.key = self._replayer.keep(packed, len(templates))
        return steps
