"""Runs a batch of commands: at first launch by launch, and as CUDA graphs once it is used again."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, repeat
from operator import add
from typing import TypeAlias

from gpudsl.base.casting import Array
from gpudsl.base.errors import KernelFailed, Other, OutOfMemory
from gpudsl.compiler.plan.memory import FREE_STACK_BYTES
from gpudsl.compiler.schedule.gpu.library import Gemm
from gpudsl.interpreters.cuda import graphs
from gpudsl.interpreters.cuda.blas import Blas, Product
from gpudsl.interpreters.cuda.context import KERNEL_FAULTS, NO_MEMORY, CallError, Context
from gpudsl.interpreters.cuda.kernels import Kernels
from gpudsl.interpreters.cuda.modules import Function
from gpudsl.interpreters.gpu.driver import Template

# A replay is two calls, and runs two small kernels of its own. Fewer launches would gain nothing.
LEAST_IN_GRAPH = 5
# In all the batches that a device keeps packed or as graphs. A node takes a few kilobytes.
MOST_KEPT = 16 << 10

_Step: TypeAlias = Kernels | Product | graphs.Graph


class Replayer:
    """What the batches of one context share. Only `Context.alone` may lead here.

    Args:
        build: Compiles a source, and gives the kernels named.
        upload: Queues a copy of some bytes to a device address.
    """

    def __init__(
        self,
        context: Context,
        blas: Blas | None,
        build: Callable[[str, Sequence[str]], list[Function]],
        upload: Callable[[Array, int], None],
    ) -> None:
        self.context, self._blas, self._build, self._upload = context, blas, build, upload
        self._helpers: list[Function] | None = None  # Empty where graphs cannot be used.
        # The launches of each large batch that has its steps, least recently used first.
        self.kept: OrderedDict[weakref.ref[Replay], int] = OrderedDict()

    def pack(self, templates: Iterable[Template], places: int) -> list[_Step]:
        """Steps that make one call for each command."""
        steps: list[_Step] = []
        for is_product, group in groupby(templates, lambda x: isinstance(x.command, Gemm)):
            if is_product:
                assert self._blas
                steps += [Product(self._blas, x.command, x.regions) for x in group]  # type: ignore[arg-type]
            else:
                steps.append(Kernels(self.context, list(group), places))
        return steps

    def as_graph(self, step: _Step) -> _Step:
        """`step` as a graph, if it is worth one and one can be made."""
        if not isinstance(step, Kernels) or len(step.packed) < LEAST_IN_GRAPH:
            return step
        # A launch of its own lets the driver grow the stack again, after it has been shrunk.
        if any(x.command.function.stack_bytes > FREE_STACK_BYTES for x in step.packed):
            return step
        try:
            if self._helpers is None:
                self._helpers = self._load_helpers()
            if not self._helpers:
                return step
            self.context.collect()
            return graphs.Graph(self.context, step, self._helpers, self._upload)
        except (MemoryError, OutOfMemory):
            return step
        except CallError as error:
            if error.status in KERNEL_FAULTS:
                raise
            return step

    def _load_helpers(self) -> list[Function]:
        """Nothing if the driver refuses. It raises what may pass, such as a lack of memory."""
        context = self.context
        if context.check(context.api.cuDriverGetVersion()) < graphs.FIRST_VERSION:
            return []
        try:
            helpers = self._build(graphs.SOURCE, graphs.NAMES)
            return helpers if graphs.updates_work(context, helpers, self._upload) else []
        except (KernelFailed, Other):  # An NVRTC that is older than the driver.
            return []
        except CallError as error:
            if error.status == NO_MEMORY or error.status in KERNEL_FAULTS:
                raise
            return []

    def keep(self, replay: "Replay", launches: int) -> weakref.ref["Replay"]:
        """Counts a batch, and gives its key in `kept`. The oldest ones make room for it."""
        self.kept.pop(key := weakref.ref(replay), None)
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
            if replay := key():
                replay.forget()
            total -= self.kept.pop(key)


class Replay:
    """A batch. Calling it submits its commands, as a `Prepared` does."""

    def __init__(
        self, replayer: Replayer, templates: Callable[[], Iterable[Template]], places: int
    ) -> None:
        self._replayer, self._templates, self._places = replayer, templates, places
        self._steps: list[_Step] | None = None
        self._key: weakref.ref[Replay] | None = None
        self._runs, self._runs_before_graphs = 0, 1

    def __call__(
        self, memories: Sequence[object], starts: Sequence[int], numbers: Sequence[int]
    ) -> None:
        addresses = map(getattr, memories, repeat("ptr"), repeat(0))  # An empty one is None.
        words = [*map(add, addresses, starts), *numbers]
        with (context := self._replayer.context)._lock:  # As `alone` does, with one call fewer.
            context.call(KernelFailed, "launching", self._launch, words)

    def _launch(self, words: Sequence[int]) -> None:
        replayer = self._replayer
        if (steps := self._steps) is None:
            templates = list(self._templates())
            steps, self._runs = replayer.pack(templates, self._places), 0
            if len(templates) >= LEAST_IN_GRAPH:
                self._key = replayer.keep(self, len(templates))
        elif self._key:
            replayer.kept.move_to_end(self._key)
            if self._runs == self._runs_before_graphs:
                steps = list(map(replayer.as_graph, steps))
        self._runs += 1
        self._steps = None  # A signal handler that runs this batch meanwhile packs its own.
        for step in steps:
            step.launch(words)
        self._steps = steps
        if replayer.context.lent:
            replayer.context.fence()

    def forget(self) -> None:
        """Drops the steps. Graphs then take twice as many runs to earn, so that none thrashes."""
        self._steps = self._key = None
        self._runs_before_graphs *= 2
