"""One run of a plan. The host runs the control flow, and submits the batches in between."""

from typing import Any

import numpy as np

from gpudsl.base.cancellation import checkpoint
from gpudsl.base.dtypes import U8
from gpudsl.compiler.plan.timing import Stopwatch
from gpudsl.interpreters.gpu.batches import Batch, Loop, Steps
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall, Span, Template
from gpudsl.interpreters.gpu.places import Places


class Run:
    """Submits commands. It changes the `memories` of the places, and the loops' `numbers`.

    With `debug` or a `watch` it waits for each launch.
    """

    def __init__(
        self,
        driver: Driver,
        places: Places,
        memories: list[Any],
        numbers: list[int],
        watch: Stopwatch | None,
        debug: bool,
    ) -> None:
        self._driver, self._watch, self._is_stepwise = driver, watch, debug or bool(watch)
        self._memories, self._starts, self._numbers = memories, places.starts.copy(), numbers
        self._unwritten = set(map(id, map(memories.__getitem__, places.borrowed)))
        self._commands: list[Dispatch | LibraryCall] = []
        self._launched = 0

    def execute(self, steps: Steps) -> None:
        """Submits the whole plan."""
        self._enqueue(steps)
        if self._commands:
            self._submit()

    def _enqueue(self, steps: Steps) -> None:
        memories, starts = self._memories, self._starts
        for step in steps:
            checkpoint()
            if isinstance(step, Batch):
                if step.prepared and not self._is_stepwise:
                    if self._commands:
                        self._submit()
                    step.prepared(memories, starts, self._numbers)
                else:
                    self._bind(step)
                self._launched += step.length
                if step.moves:
                    moved = [(x, memories[y], starts[y]) for x, y in step.moves.items()]
                    for place, memory, start in moved:
                        memories[place], starts[place] = memory, start
            elif isinstance(step, Loop):
                self._repeat(step)
            else:
                self._enqueue(step.sides[0 if self._read_flag(step.flag) else 1])

    def _repeat(self, loop: Loop) -> None:
        last_read, done = self._launched, 0
        while done != loop.trips:
            if self._launched - last_read >= loop.most_ahead:
                last_read = self._launched
                if not self._read_flag(loop.flag):
                    break
            passes = loop.middle if done else loop.first
            if loop.trips and done + passes.number > loop.trips:
                passes = loop.last
            self._numbers[loop.depth] = done
            self._enqueue(passes.steps)
            done += passes.number
        self._numbers[loop.depth] = 0  # A loop within a batch counts from this.

    def _bind(self, batch: Batch) -> None:
        for number, templates in batch.launches():
            self._commands += map(self._command, templates)
            if self._watch:
                with self._watch.timing(number):
                    self._submit()

    def _command(self, template: Template) -> Dispatch | LibraryCall:
        command, regions, fields = template
        spans = []
        for place, start, nbytes, written in regions:
            memory = self._memories[place]
            written = written and id(memory) not in self._unwritten
            spans.append(Span(memory, self._starts[place] + start, nbytes, written))
        if not isinstance(command, Dispatch):
            return LibraryCall(command, *spans)
        constants = bytearray(command.constants)
        for offset, size, number, addend in fields:
            value = self._numbers[number] + addend
            constants[offset : offset + size] = value.to_bytes(size, "little")
        return command._replace(buffers=spans, constants=bytes(constants))

    def _submit(self) -> None:
        if self._commands:
            self._driver.submit(self._commands, debug=self._is_stepwise)
            self._commands = []

    def _read_flag(self, place: int | None) -> bool:
        """Waits for the device. With no flag it reads a byte that is true."""
        self._submit()
        assert place is None or self._starts[place] == 0
        memory = self._driver.write(np.ones(1, U8)) if place is None else self._memories[place]
        self._driver.read(memory, byte := np.empty(1, U8))
        return bool(byte[0])
