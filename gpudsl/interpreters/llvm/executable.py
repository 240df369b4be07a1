"""Encodes an execution plan as bytecode for the native runtime, and runs it."""

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import U8
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.execution_plan import Choose, ExecutionPlan, Order, PlannedLaunch, Repeat
from gpudsl.compiler.plan.timing import Stopwatch
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Constant, Parameter
from gpudsl.interpreters.llvm import native, runtime
from gpudsl.interpreters.llvm.buffers import POOL, address_of
from gpudsl.interpreters.llvm.code import Code
from gpudsl.passes.bounds_checks import failure
from gpudsl.reports.cost import count_flops
from gpudsl.runtime.interpreter import Executable, Timed

_LONG_FLOPS = 1 << 32  # A plan past this may take long enough for someone to press Ctrl-C.
_WORD = (1 << 64) - 1


def _record(kind: int, count: int, *arguments: tuple[int, int]) -> list[int]:
    return [kind, count, len(arguments), *(word for pair in arguments for word in pair)]


class NativeExecutable:
    """A graph as one native call.

    The frame of a call holds the runtime's own slots, the workspace, the outputs, the scalars,
    the temporaries that loops swap, and then the inputs.
    """

    def __init__(
        self, graph: Graph, plan: ExecutionPlan, kernels: Mapping[str, Code], threads: int
    ) -> None:
        self.steps = len(graph.steps)
        self._graph, self._plan, self._kernels = graph, plan.without_text(), kernels
        self._outputs, (self._starts, _, self._workspace) = plan.outputs, plan.workspace
        self._can_fail = len(self._outputs) > len(graph.outputs)
        self._threads = threads if any(each.tasks > 1 for each in plan.launches) else 1
        self._is_long = count_flops(graph, by_cost=True) >= _LONG_FLOPS
        self._first_scalar = runtime.FIRST_FREE_SLOT + 1 + len(self._outputs)
        after = self._first_scalar + sum(isinstance(each.op, Parameter) for each in graph.steps)
        self._swapped = {number: after + k for k, number in enumerate(plan.double_buffers)}
        self._first_input = after + len(self._swapped)
        self._most = max([2, *(len(each.arguments) for each in plan.launches)])
        self._link()

    def _link(self) -> None:
        tier0 = [each for each in self._kernels.values() if each.is_tier0]
        self._bytecode = self._whole(self._in_order(self._plan.order, self._launches()))
        self._tier0 = tier0

    def _review(self) -> None:
        for each in (tier0 := self._tier0):
            each.count_run()
        if not any(each.is_tier0 for each in tier0):
            self._link()

    def executable(self, *, cached: bool) -> Executable:
        """This plan, as a device gives it."""
        return Executable(self.run, self._workspace, timed=self._timed, cached=cached)

    def _launches(self) -> list[list[int]]:
        return [
            _record(
                self._kernels[str(launch.kernel)].address,
                launch.tasks,
                *(self._locate(launch, argument) for argument in launch.arguments),
            )
            for launch in self._plan.launches
        ]

    def _whole(self, words: list[int]) -> "array[int]":
        return array("Q", [x & _WORD for x in (self._most, *words, *_record(runtime.END, 0))])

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

    def _locate(self, launch: PlannedLaunch, argument: ir.Argument) -> tuple[int, int]:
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

    def run(
        self,
        inputs: Sequence[Array],
        scalars: Sequence[np.generic],
        go: Callable[["array[int]"], None] | None = None,
    ) -> list[Array]:
        """The outputs. `go` is given the frame, in place of the whole plan."""
        if self._tier0:
            self._review()
        outputs = [POOL.empty(shape, dtype) for shape, dtype in self._outputs]
        workspace = POOL.empty((self._workspace,), U8) if self._workspace else None
        start = 0 if workspace is None else address_of(workspace)
        frame = [0, 0, start, *map(address_of, outputs)]
        if scalars:
            frame += [int.from_bytes(each.tobytes(), "little") for each in scalars]
        if self._swapped:
            frame += [start + self._starts[x] for x in self._swapped]
        frame += map(address_of, inputs)
        if go:
            go(array("Q", frame))
        else:
            runtime.run_plan(self._bytecode, self._threads, self._is_long, array("Q", frame))
        if self._can_fail and (fault := outputs.pop().tolist())[0]:
            raise failure(self._graph, *fault)
        return outputs

    def _timed(self, inputs: Sequence[Array], scalars: Sequence[np.generic]) -> Timed:
        """Steers from here, with a native call for each launch."""
        watch, plans = Stopwatch(self._plan), list(map(self._whole, self._launches()))

        def follow(order: Order, frame: "array[int]") -> None:
            def holds(flag: Slot) -> bool:
                slot, offset = self._address(flag, 0)
                return ctypes.string_at(frame[slot] + offset, 1) != b"\0"

            for item in order:
                match item:
                    case Repeat(flag, _, body, pairs):
                        while holds(flag):
                            follow(body, frame)
                            for a, b in ((self._swapped[x], self._swapped[y]) for x, y in pairs):
                                frame[a], frame[b] = frame[b], frame[a]
                    case Choose(flag, sides):
                        follow(sides[0 if holds(flag) else 1], frame)
                    case number:
                        with watch.timing(number):
                            runtime.run_plan(plans[number], self._threads, self._is_long, frame)

        return self.run(inputs, scalars, partial(follow, self._plan.order)), watch.times()
