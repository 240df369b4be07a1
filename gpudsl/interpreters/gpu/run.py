"""One run of a plan. The host runs the control flow, and batches the launches in between."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import U8
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.lower.ops import Counter
from gpudsl.compiler.plan.execution_plan import Choose, Order, Repeat, Swap
from gpudsl.compiler.plan.timing import Stopwatch
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.primitives import Parameter
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall, Span

# A loop of known length waits for the device only after this many launches. That bounds the queue,
# and the time until Ctrl-C or a failure stops it.
_MOST_AHEAD = 1024


class UnboundCommand(NamedTuple):
    """A command that lacks the buffers and scalars of a run.

    Each of `patches` is an offset in its constants, and the scalar that goes there.
    """

    command: Dispatch | LibraryRoutine
    slots: list[Slot]
    patches: list[tuple[int, Parameter | Counter]]


class Run:
    """Binds and submits commands. `spans` has each slot's memory, and `bits` each scalar's."""

    def __init__(
        self,
        driver: Driver,
        launches: Sequence[UnboundCommand],
        spans: dict[Slot, Span],
        bits: Sequence[bytes],
        watch: Stopwatch | None,
        *,
        debug: bool,
    ) -> None:
        self._driver, self._launches, self._debug = driver, launches, debug
        self._spans, self._bits, self._watch = spans, bits, watch
        self._commands: list[Dispatch | LibraryCall] = []
        self._launched = 0
        self._passes: list[int] = []  # Those made so far by each loop around the current point.

    def execute(self, order: Order) -> None:
        """Submits the whole plan."""
        self._enqueue(order)
        self._submit()

    def _enqueue(self, order: Order) -> None:
        for item in order:
            match item:
                case Repeat():
                    self._repeat(item)
                case Choose(flag, sides):
                    self._enqueue(sides[0 if self._read_flag(flag) else 1])
                case Swap(one, other):
                    a, b = Slot("temporary", one), Slot("temporary", other)
                    self._spans[a], self._spans[b] = self._spans[b], self._spans[a]
                case number:
                    self._bind(self._launches[number])
                    if self._watch:
                        with self._watch.timing(number):
                            self._submit()

    def _repeat(self, loop: Repeat) -> None:
        last_read = self._launched
        self._passes.append(0)
        while self._passes[-1] != loop.trips:
            if loop.trips is None or self._launched - last_read >= (
                1 if loop.is_slow else _MOST_AHEAD
            ):
                last_read = self._launched
                if not self._read_flag(loop.flag):
                    break
            self._enqueue(loop.body)
            self._enqueue(() if self._passes[-1] else loop.after_first)
            self._passes[-1] += 1
        self._passes.pop()

    def _bind(self, launch: UnboundCommand) -> None:
        command, spans = launch.command, [self._spans[slot] for slot in launch.slots]
        self._launched += 1
        if isinstance(command, LibraryRoutine):
            self._commands += [LibraryCall(gemm, *spans) for gemm in command.calls]
            return
        constants = bytearray(command.constants)
        for start, scalar in launch.patches:
            if isinstance(scalar, Counter):
                bits = self._passes[scalar.depth].to_bytes(8, "little")
            else:
                bits = self._bits[scalar.index]
            constants[start : start + len(bits)] = bits
        self._commands.append(command._replace(buffers=spans, constants=bytes(constants)))

    def _submit(self) -> None:
        if self._commands:
            self._driver.submit(self._commands, debug=self._debug or bool(self._watch))
            self._commands = []

    def _read_flag(self, flag: Slot | None) -> bool:
        """Waits for the device. With no flag it reads a byte that is true."""
        self._submit()
        memory, start = self._spans[flag][:2] if flag else (self._driver.write(np.ones(1, U8)), 0)
        assert start == 0
        self._driver.read(memory, byte := np.empty(1, U8))
        return bool(byte[0])
