"""Compiles a graph's kernels, and lays its launches out as a plan for the native runtime."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.compiler.cpu.schedule import cpu_schedule
from gpudsl.compiler.fusion.launches import Launch, Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.ordering import Choose, Order, Repeat
from gpudsl.compiler.pipeline import Lowered, Policy, lower
from gpudsl.graph.cache import Cache
from gpudsl.graph.casting import Array
from gpudsl.graph.checks import failure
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
    debug: bool = False


def generate(graph: Graph, options: Options) -> tuple[Lowered[ir.Routine], list[str]]:
    """The launches for `graph`, and the text of each one's kernel."""
    processor = options.machine.processor(options.threads)
    schedule = cpu_schedule(processor, fast_math=options.fast_math, debug=options.debug)
    lowered = lower(graph, schedule, options.policy)
    routines = {id(routine): routine for _, routine in lowered.launches}
    texts = {key: print_routine(routine, options.machine) for key, routine in routines.items()}
    return lowered, [texts[id(routine)] for _, routine in lowered.launches]


def _load(text: str, machine: Machine, kernels: Cache[native.Library]) -> native.Library:
    return kernels.get(
        (machine, text), lambda: native.Library(native.object_code(text, machine), [ENTRY])
    )


def _record(kind: int, count: int, *arguments: tuple[int, int]) -> list[int]:
    return [kind, count, len(arguments), *(word for pair in arguments for word in pair)]


class NativePlan:
    """A graph as one native call.

    The frame of a call holds the runtime's own slots, the workspace, the outputs, the scalars,
    the temporaries that loops swap, and then the inputs.
    """

    def __init__(self, graph: Graph, options: Options, kernels: Cache[native.Library]) -> None:
        lowered, texts = generate(graph, options)
        self.steps = len(graph.steps)
        self.workspace_bytes = lowered.workspace.size
        self._graph, self._can_fail = graph, lowered.graph is not graph
        self._outputs = [lowered.graph.steps[at][2:] for at in lowered.graph.outputs]
        self._threads = (
            options.threads if any(each.tasks > 1 for _, each in lowered.launches) else 1
        )
        self._is_long = count_flops(graph, by_cost=True) >= _LONG_FLOPS
        self._starts = lowered.workspace.starts
        self._first_scalar = runtime.FIRST_FREE_SLOT + 1 + len(self._outputs)
        after = self._first_scalar + sum(isinstance(each.op, Parameter) for each in graph.steps)
        self._swapped = {number: after + k for k, number in enumerate(lowered.swapped)}
        self._first_input = after + len(self._swapped)

        self._libraries = {text: _load(text, options.machine, kernels) for text in set(texts)}
        records = [
            _record(
                self._libraries[text][ENTRY],
                routine.tasks,
                *(self._locate(launch, argument) for argument in routine.arguments),
            )
            for (launch, routine), text in zip(lowered.launches, texts, strict=True)
        ]
        most = max([2, *(len(each.arguments) for _, each in lowered.launches)])
        words = [most, *self._in_order(lowered.order, records), *_record(runtime.END, 0)]
        self._plan = array("Q", [word & _WORD for word in words])

    def _in_order(self, order: Order, launches: list[list[int]]) -> list[int]:
        words: list[int] = []
        for item in order:
            match item:
                case Repeat(flag, _, body, pairs):
                    inside = self._in_order(body, launches)
                    for pair in pairs:
                        slots = ((runtime.ZERO_SLOT, self._swapped[each]) for each in pair)
                        inside += _record(runtime.SWAP, 0, *slots)
                    words += self._unless(flag, inside, None)
                case Choose(flag, sides):
                    if_true, if_false = (self._in_order(side, launches) for side in sides)
                    words += self._unless(flag, if_true, len(if_false)) + if_false
                case number:
                    words += launches[number]
        return words

    def _unless(self, flag: Slot, words: list[int], onward: int | None) -> list[int]:
        """Skips `words` unless `flag` is true. After them it jumps `onward`, or else back."""
        skipped = len(words) + len(_record(runtime.JUMP, 0))
        test = _record(runtime.JUMP_UNLESS, skipped, self._address(flag, 0))
        return (
            test + words + _record(runtime.JUMP, -len(test) - skipped if onward is None else onward)
        )

    def _locate(self, launch: Launch, argument: ir.Argument) -> tuple[int, int]:
        """The slot of the frame, and what to add to it."""
        match argument:
            case ir.SizeArgument(value):
                return runtime.ZERO_SLOT, value
            case ir.SymbolArgument(library, symbol):
                return runtime.ZERO_SLOT, native.address_of(library, symbol)
            case ir.ScalarArgument(number):
                scalar = launch.scalars[number]
                if isinstance(scalar, Constant):
                    return runtime.ZERO_SLOT, int.from_bytes(scalar.bits, "little")
                return self._first_scalar + scalar.index, 0
        return self._address(launch.buffers[argument.number], argument.start)

    def _address(self, slot: Slot, start: int) -> tuple[int, int]:
        kind, number = slot
        if kind == "temporary" and number in self._swapped:
            return self._swapped[number], start
        if kind == "temporary":
            return runtime.FIRST_FREE_SLOT, self._starts[number] + start
        first = self._first_input if kind == "input" else runtime.FIRST_FREE_SLOT + 1
        return first + number, start

    def __call__(self, inputs: Sequence[Array], scalars: Sequence[np.generic]) -> list[Array]:
        outputs = [POOL.empty(shape, dtype) for shape, dtype in self._outputs]
        workspace = POOL.empty((self.workspace_bytes,), U8) if self.workspace_bytes else None
        frame = array("Q", [0, 0, 0 if workspace is None else workspace.ctypes.data])
        frame.extend([each.ctypes.data for each in outputs])
        frame.extend([int.from_bytes(each.tobytes(), "little") for each in scalars])
        frame.extend([frame[runtime.FIRST_FREE_SLOT] + self._starts[x] for x in self._swapped])
        frame.extend([each.ctypes.data for each in inputs])
        runtime.run_plan(self._plan, frame, self._threads, is_long=self._is_long)
        if self._can_fail and (fault := outputs.pop().tolist())[0]:
            raise failure(self._graph, *fault)
        return outputs
