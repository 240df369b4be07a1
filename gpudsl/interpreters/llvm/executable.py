"""Encodes an execution plan as bytecode for the native runtime, and runs it."""

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from gpudsl.base.cancellation import SCOPE
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import U8
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import Counter
from gpudsl.compiler.plan.execution_plan import (
    Choose,
    ExecutionPlan,
    Order,
    PlannedLaunch,
    Repeat,
    Swap,
    Wavefront,
    walk,
)
from gpudsl.compiler.plan.timing import Stopwatch
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Constant, Input, Parameter
from gpudsl.interpreters.llvm import native, runtime
from gpudsl.interpreters.llvm.buffers import POOL, Block, address_of
from gpudsl.interpreters.llvm.code import Code
from gpudsl.passes.bounds_checks import failure
from gpudsl.reports.cost import boundary_bytes, count_flops
from gpudsl.runtime.interpreter import Executable, PackedInput, Prepacking, Timed

_LONG_FLOPS = 1 << 32  # A plan past this may take long enough for someone to press Ctrl-C.
_FEWEST_STAGES = 2  # A wavefront uses more threads even if that leaves it only so many stages.
_PARTS_PER_THREAD = 8
_WORD = (1 << 64) - 1
_RESERVED = (0,) * runtime.FIRST_FREE_SLOT


def _instruction(opcode: int, count: int, *arguments: tuple[int, int]) -> list[int]:
    return [opcode, count, len(arguments), *(word for pair in arguments for word in pair)]


class NativeExecutable:
    """A linked plan, which runs as one native call. runtime.ll describes the bytecode.

    Each call has a frame: an array of words, to which the bytecode's arguments are relative. It
    holds the runtime's own slots, the workspace, the outputs, the scalars, the temporaries that
    are swapped, the loops' counters, the packed copies of inputs, and then the inputs.
    """

    def __init__(
        self, graph: Graph, plan: ExecutionPlan, kernels: Mapping[str, Code], threads: int
    ) -> None:
        self.steps, self.aliases = len(graph.steps), plan.aliases
        self._plan, self._kernels = plan.without_text(), kernels
        self._outputs, (self._starts, _, self._workspace) = plan.outputs, plan.workspace
        self._overwritten = {output: number for number, output in plan.aliases}
        self._has_separate = bool(plan.borrowed or plan.returned)
        self._can_fail = len(self._outputs) > len(graph.outputs)
        self._threads = threads if any(launch.tasks > 1 for launch in plan.launches) else 1
        self._is_long = count_flops(graph, by_cost=True) + boundary_bytes(graph) >= _LONG_FLOPS
        self._first_scalar = runtime.FIRST_FREE_SLOT + 1 + len(self._outputs)
        scalars = sum(isinstance(step.op, Parameter) for step in graph.steps)
        slots = enumerate(plan.swapped, self._first_scalar + scalars)
        self._swapped = {number: slot for slot, number in slots}
        self._first_counter = self._first_scalar + scalars + len(self._swapped)
        loops = [item for item in walk(plan.order) if isinstance(item, Repeat)]
        self._counters = [0] * len(loops)
        self._first_packed = self._first_counter + len(self._counters)
        packers = {
            (launch.buffers[x.number], x.layout): (launch, x)
            for launch in plan.launches
            for x in launch.arguments
            if isinstance(x, ir.PackedArgument) and x.nbytes
            if launch.buffers[x.number].kind == "input"
        }
        self._packers = list(packers.values())
        self._packed_slots = {key: slot for slot, key in enumerate(packers, self._first_packed)}
        self._none_packed = [0] * len(packers)
        self._input_bytes = {x.op.index: x.nbytes for x in graph.steps if isinstance(x.op, Input)}
        self._first_input = self._first_packed + len(packers)
        self._most_arguments = 4 + max((len(x.arguments) for x in plan.launches), default=0)
        self._most_stages = max((x.wavefront.stages for x in loops if x.wavefront), default=0)
        self._link()

    def _link(self) -> None:
        tier0 = [code for code in self._kernels.values() if code.is_tier0]
        self._bytecode = self._terminate(self._encode(self._plan.order, self._encode_launches()))
        self._launch = partial(runtime.run_plan, self._bytecode, self._threads, self._is_long)
        self._tier0 = tier0

    def _count_run(self) -> None:
        """Links again, to the optimised code, once every kernel has tiered up."""
        for code in (tier0 := self._tier0):
            code.count_run()
        if not any(code.is_tier0 for code in tier0):
            self._link()

    def executable(self, *, cached: bool) -> Executable:
        """What `Device.compile` gives."""
        return Executable(self.run, self._plan.scratch_bytes, timed=self._timed, cached=cached)

    def prepacking(self, plain: Executable) -> Prepacking | None:
        """What its products pack of the inputs, if anything. `plain` is its `executable`."""
        inputs = []
        for launch, argument in self._packers:
            number, pack = (
                launch.buffers[argument.number].number,
                partial(self._pack, launch, argument),
            )
            size = self._input_bytes[number]
            inputs.append(PackedInput(number, size, argument.layout, argument.nbytes, pack))

        def given(packed: Sequence[Block | None]) -> Executable:
            run, timed = partial(self.run, packed=packed), partial(self._timed, packed=packed)
            return plain._replace(run=run, timed=timed)

        return Prepacking(inputs, given) if inputs else None

    def _pack(self, launch: PlannedLaunch, argument: ir.PackedArgument, source: Array) -> Block:
        """Runs just the packing of one launch, into a new block."""
        block, slot = Block(argument.nbytes), launch.buffers[argument.number]
        frame = array("Q", [0] * (self._first_input + max(self._input_bytes) + 1))
        frame[self._packed_slots[slot, argument.layout]] = block.address
        frame[self._first_input + slot.number] = address_of(source)
        bytecode = self._terminate(self._encode_launch(launch, only_packs=True))
        runtime.run_plan(bytecode, self._threads, False, frame, (self, source, block))
        return block

    def _encode_launches(self) -> list[list[int]]:
        return list(map(self._encode_launch, self._plan.launches))

    def _encode_launch(self, launch: PlannedLaunch, *, only_packs: bool = False) -> list[int]:
        arguments = (self._locate(launch, x, only_packs) for x in launch.arguments)
        return _instruction(self._kernels[str(launch.kernel)].address, launch.tasks, *arguments)

    def _terminate(self, words: list[int]) -> "array[int]":
        words = [self._most_arguments, self._most_stages, *words, *_instruction(runtime.END, 0)]
        return array("Q", [x & _WORD for x in words])

    def _encode(self, order: Order, launches: list[list[int]], depth: int = 0) -> list[int]:
        words: list[int] = []
        for item in order:
            match item:
                case Repeat(wavefront=Wavefront() as wavefront):
                    words += self._encode_wavefront(item, wavefront, launches, depth)
                case Repeat(body=body):
                    words += self._encode_loop(item, depth, self._encode(body, launches, depth + 1))
                case Choose(flag, sides):
                    if_true, if_false = (self._encode(side, launches, depth) for side in sides)
                    if_true += _instruction(runtime.JUMP, len(if_false))
                    words += _instruction(runtime.JUMP_UNLESS, len(if_true), self._address(flag, 0))
                    words += if_true + if_false
                case Swap():
                    slots = ((runtime.ZERO_SLOT, self._swapped[number]) for number in item)
                    words += _instruction(runtime.SWAP, 0, *slots)
                case number:
                    words += launches[number]
        return words

    def _encode_wavefront(
        self, loop: Repeat, wavefront: Wavefront, launches: list[list[int]], depth: int
    ) -> list[int]:
        """A loop that queues its launches, and runs them whenever it has enough."""
        stages, blocks, firsts = wavefront
        parts = max(1, min(self._threads, blocks // (2 * _FEWEST_STAGES)))
        stages = min(stages, blocks // (2 * parts)) if parts > 1 else stages  # Triangles must fit.
        if parts > 1:  # Threads that differ in speed can then steal.
            parts *= min(_PARTS_PER_THREAD, blocks // (2 * stages * parts))
        sizes, words, starts = [(runtime.ZERO_SLOT, x) for x in (blocks, parts)], [], iter(firsts)
        for item in loop.body:
            if not isinstance(item, int):
                words += self._encode((item,), launches)
                continue
            address, tasks, count, *arguments = launches[item]
            record = [(runtime.ZERO_SLOT, x) for x in (address, tasks, next(starts), 0)]
            words += [runtime.ENQUEUE, 0, len(record) + count, *chain(*record), *arguments]
            words += _instruction(runtime.FLUSH, stages, *sizes)
        return self._encode_loop(loop, depth, words) + _instruction(runtime.FLUSH, 1, *sizes)

    def _encode_loop(self, loop: Repeat, depth: int, body: list[int]) -> list[int]:
        """A loop that counts its passes in the slot for its `depth`."""
        flag, trips, counter = loop.flag, loop.trips, self._first_counter + depth
        slot, jump_length = (runtime.ZERO_SLOT, counter), len(_instruction(runtime.JUMP, 0))
        if once := self._encode(loop.after_first, []):
            body += _instruction(runtime.JUMP_IF_ZERO, jump_length, (counter, 0))
            body += _instruction(runtime.JUMP, len(once)) + once
        words = body + _instruction(runtime.SET, 0, slot, (counter, 1))
        tests = [] if flag is None else [(runtime.JUMP_UNLESS, self._address(flag, 0))]
        tests += [] if trips is None else [(runtime.JUMP_IF_ZERO, (counter, -trips))]
        for opcode, argument in tests:
            words = _instruction(opcode, len(words) + jump_length, argument) + words
        words += _instruction(runtime.JUMP, -len(words) - jump_length)
        return _instruction(runtime.SET, 0, slot, (runtime.ZERO_SLOT, 0)) + words

    def _locate(
        self, launch: PlannedLaunch, argument: ir.Argument, only_packs: bool
    ) -> tuple[int, int]:
        """An argument as a slot of the frame, and an offset to add to that slot's value."""
        match argument:
            case ir.SizeArgument(value):
                return runtime.ZERO_SLOT, value
            case ir.PackedArgument(number, layout):
                return self._packed_slots.get(
                    (launch.buffers[number], layout), runtime.ZERO_SLOT
                ), 0
            case ir.PackingArgument():
                return runtime.ZERO_SLOT, int(only_packs)
            case ir.SymbolArgument(library, symbol):
                return runtime.ZERO_SLOT, native.address_of(library, symbol)
            case ir.ScalarArgument(number):
                scalar = launch.scalars[number]
                if isinstance(scalar, Constant):
                    return runtime.ZERO_SLOT, int.from_bytes(scalar.bits, "little")
                if isinstance(scalar, Counter):
                    return self._first_counter + scalar.depth, 0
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
        runner: Callable[["array[int]", object], None] | None = None,
        packed: Sequence[Block | None] = (),
    ) -> list[Array]:
        """The outputs. If there is a `runner`, it runs the launches, given the frame's data."""
        if self._tier0:
            self._count_run()
        if taken := self._overwritten:
            outputs = [
                inputs[taken[k]].reshape(shape) if k in taken else POOL.empty(shape, dtype)
                for k, (shape, dtype) in enumerate(self._outputs)
            ]
        else:
            outputs = [POOL.empty(shape, dtype) for shape, dtype in self._outputs]
        workspace = POOL.empty((self._workspace,), U8) if self._workspace else None
        start = 0 if workspace is None else address_of(workspace)
        frame = [*_RESERVED, start, *map(address_of, outputs)]
        if scalars:
            frame += [int.from_bytes(x.tobytes(), "little") for x in scalars]
        separate = self._separate(inputs, outputs) if self._has_separate else {}
        if self._swapped:
            frame += [
                address_of(separate[x]) if x in separate else start + self._starts[x]
                for x in self._swapped
            ]
        frame += self._counters
        frame += [x.address if x else 0 for x in packed] if packed else self._none_packed
        frame += map(address_of, inputs)
        words, held = array("Q", frame), (self, inputs, outputs, workspace, separate, packed)
        if scope := SCOPE.get():
            runtime.run_in_scope(scope, runner or self._launch, words, held)
        else:
            (runner or self._launch)(words, held)
        if separate:
            arrays = {address_of(x): x for x in separate.values()}
            for number, k in self._plan.returned:
                shape, dtype = self._outputs[k]
                outputs[k] = arrays[words[self._swapped[number]]].view(dtype).reshape(shape)
        if self._can_fail and (fault := outputs.pop().tolist())[0]:
            raise failure(self._plan.fault_sites, *fault)
        return outputs

    def _separate(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> dict[int, Array]:
        """The memory that each temporary outside the workspace starts with."""
        plan, sizes = self._plan, self._plan.workspace.sizes
        found = {number: POOL.empty((sizes[number],), U8) for number in plan.spares}
        found |= {number: inputs[k] for number, k in plan.borrowed}
        return found | {number: outputs[k] for number, k in plan.returned}

    def _timed(
        self,
        inputs: Sequence[Array],
        scalars: Sequence[np.generic],
        packed: Sequence[Block | None] = (),
    ) -> Timed:
        """Runs the control flow in Python, with one timed native call for each launch."""
        watch = Stopwatch(self._plan)
        bytecodes = list(map(self._terminate, self._encode_launches()))

        def execute(order: Order, frame: "array[int]", held: object, depth: int = 0) -> None:
            def is_set(flag: Slot) -> bool:
                slot, offset = self._address(flag, 0)
                return ctypes.string_at(frame[slot] + offset, 1) != b"\0"

            for item in order:
                match item:
                    case Repeat(flag, trips, body):
                        frame[counter := self._first_counter + depth] = 0
                        while (flag is None or is_set(flag)) and frame[counter] != trips:
                            if frame[runtime.CANCEL_SLOT]:
                                return
                            execute(body, frame, held, depth + 1)
                            execute(() if frame[counter] else item.after_first, frame, held)
                            frame[counter] += 1
                    case Choose(flag, sides):
                        execute(sides[0 if is_set(flag) else 1], frame, held, depth)
                    case Swap(one, other):
                        a, b = self._swapped[one], self._swapped[other]
                        frame[a], frame[b] = frame[b], frame[a]
                    case number:
                        with watch.timing(number):
                            runtime.run_plan(bytecodes[number], self._threads, False, frame, held)

        def runner(frame: "array[int]", held: object) -> None:
            work = partial(execute, self._plan.order, frame, held)
            runtime.run_interruptibly(work, frame) if self._is_long else work()

        return self.run(inputs, scalars, runner, packed), watch.times()
