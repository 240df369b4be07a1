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
from gpudsl.reports.cost import boundary_bytes, count_flops
from gpudsl.runtime.interpreter import Executable, Timed

_LONG_FLOPS = 1 << 32  # A plan past this may take long enough for someone to press Ctrl-C.
_WORD = (1 << 64) - 1


def _instruction(opcode: int, count: int, *arguments: tuple[int, int]) -> list[int]:
    return [opcode, count, len(arguments), *(word for pair in arguments for word in pair)]


class NativeExecutable:
    """A linked plan, which runs as one native call. runtime.ll describes the bytecode.

    Each call has a frame: an array of words, to which the bytecode's arguments are relative. It
    holds the runtime's own slots, the workspace, the outputs, the scalars, the double buffers,
    and then the inputs.
    """

    def __init__(
        self, graph: Graph, plan: ExecutionPlan, kernels: Mapping[str, Code], threads: int
    ) -> None:
        self.steps = len(graph.steps)
        self._plan, self._kernels = plan.without_text(), kernels
        self._outputs, (self._starts, _, self._workspace) = plan.outputs, plan.workspace
        self._can_fail = len(self._outputs) > len(graph.outputs)
        self._threads = threads if any(launch.tasks > 1 for launch in plan.launches) else 1
        self._is_long = count_flops(graph, by_cost=True) + boundary_bytes(graph) >= _LONG_FLOPS
        self._first_scalar = runtime.FIRST_FREE_SLOT + 1 + len(self._outputs)
        scalars = sum(isinstance(step.op, Parameter) for step in graph.steps)
        slots = enumerate(plan.double_buffers, self._first_scalar + scalars)
        self._double_buffers = {number: slot for slot, number in slots}
        self._first_input = self._first_scalar + scalars + len(self._double_buffers)
        self._most_arguments = max([2, *(len(launch.arguments) for launch in plan.launches)])
        self._link()

    def _link(self) -> None:
        tier0 = [code for code in self._kernels.values() if code.is_tier0]
        self._bytecode = self._terminate(self._encode(self._plan.order, self._encode_launches()))
        self._tier0 = tier0

    def _count_run(self) -> None:
        """Links again, to the optimised code, once every kernel has tiered up."""
        for code in (tier0 := self._tier0):
            code.count_run()
        if not any(code.is_tier0 for code in tier0):
            self._link()

    def executable(self, *, cached: bool) -> Executable:
        """What `Device.compile` gives."""
        return Executable(self.run, self._workspace, timed=self._timed, cached=cached)

    def _encode_launches(self) -> list[list[int]]:
        return [
            _instruction(
                self._kernels[str(launch.kernel)].address,
                launch.tasks,
                *(self._locate(launch, argument) for argument in launch.arguments),
            )
            for launch in self._plan.launches
        ]

    def _terminate(self, words: list[int]) -> "array[int]":
        words = [self._most_arguments, *words, *_instruction(runtime.END, 0)]
        return array("Q", [x & _WORD for x in words])

    def _encode(self, order: Order, launches: list[list[int]]) -> list[int]:
        words: list[int] = []
        for item in order:
            match item:
                case Repeat(flag, _, body, pairs):
                    iteration = self._encode(body, launches)
                    for pair in pairs:
                        slots = ((runtime.ZERO_SLOT, self._double_buffers[x]) for x in pair)
                        iteration += _instruction(runtime.SWAP, 0, *slots)
                    words += self._encode_if(flag, iteration, None)
                case Choose(flag, sides):
                    if_true, if_false = (self._encode(side, launches) for side in sides)
                    words += self._encode_if(flag, if_true, len(if_false)) + if_false
                case number:
                    words += launches[number]
        return words

    def _encode_if(self, flag: Slot, words: list[int], onward: int | None) -> list[int]:
        """Runs `words` if `flag` is true. It then skips `onward` words, or with None loops back."""
        skipped = len(words) + len(_instruction(runtime.JUMP, 0))
        test = _instruction(runtime.JUMP_UNLESS, skipped, self._address(flag, 0))
        jump = _instruction(runtime.JUMP, -len(test) - skipped if onward is None else onward)
        return test + words + jump

    def _locate(self, launch: PlannedLaunch, argument: ir.Argument) -> tuple[int, int]:
        """An argument as a slot of the frame, and an offset to add to that slot's value."""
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
        if kind == "temporary" and number in self._double_buffers:
            return self._double_buffers[number], start
        if kind == "temporary":
            return runtime.FIRST_FREE_SLOT, self._starts[number] + start
        first = self._first_input if kind == "input" else runtime.FIRST_FREE_SLOT + 1
        return first + number, start

    def run(
        self,
        inputs: Sequence[Array],
        scalars: Sequence[np.generic],
        runner: Callable[["array[int]", object], None] | None = None,
    ) -> list[Array]:
        """The outputs. If there is a `runner`, it runs the launches, given the frame's data."""
        if self._tier0:
            self._count_run()
        outputs = [POOL.empty(shape, dtype) for shape, dtype in self._outputs]
        workspace = POOL.empty((self._workspace,), U8) if self._workspace else None
        start = 0 if workspace is None else address_of(workspace)
        frame = [0, 0, start, *map(address_of, outputs)]
        if scalars:
            frame += [int.from_bytes(x.tobytes(), "little") for x in scalars]
        if self._double_buffers:
            frame += [start + self._starts[x] for x in self._double_buffers]
        frame += map(address_of, inputs)
        held = self, inputs, outputs, workspace
        if runner:
            runner(array("Q", frame), held)
        else:
            runtime.run_plan(self._bytecode, self._threads, self._is_long, array("Q", frame), held)
        if self._can_fail and (fault := outputs.pop().tolist())[0]:
            raise failure(self._plan.fault_sites, *fault)
        return outputs

    def _timed(self, inputs: Sequence[Array], scalars: Sequence[np.generic]) -> Timed:
        """Runs the control flow in Python, with one timed native call for each launch."""
        watch = Stopwatch(self._plan)
        bytecodes = list(map(self._terminate, self._encode_launches()))

        def execute(order: Order, frame: "array[int]", held: object) -> None:
            def is_set(flag: Slot) -> bool:
                slot, offset = self._address(flag, 0)
                return ctypes.string_at(frame[slot] + offset, 1) != b"\0"

            for item in order:
                match item:
                    case Repeat(flag, _, body, pairs):
                        while is_set(flag):
                            execute(body, frame, held)
                            for pair in pairs:
                                a, b = (self._double_buffers[x] for x in pair)
                                frame[a], frame[b] = frame[b], frame[a]
                    case Choose(flag, sides):
                        execute(sides[0 if is_set(flag) else 1], frame, held)
                    case number:
                        with watch.timing(number):
                            code = bytecodes[number]
                            runtime.run_plan(code, self._threads, self._is_long, frame, held)

        return self.run(inputs, scalars, partial(execute, self._plan.order)), watch.times()
