"""Packs the parameters of kernel launches once, so that a run writes only what differs."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.status import CallError
from gpudsl.interpreters.cuda.streams import Stream
from gpudsl.interpreters.gpu.driver import Dispatch, Template

_WRITERS = {4: struct.Struct("<I").pack_into, 8: struct.Struct("<Q").pack_into}  # By size.


class Patch(NamedTuple):
    """The `size` bytes at `offset` in a kernel's parameters are a run's `word` plus `addend`.

    A run's words are the address of each place, and then its numbers.
    """

    offset: int
    size: int
    word: int
    addend: int


class PackedKernel(NamedTuple):
    """A launch. `parameters` is the address of its `kernelParams`: a pointer to each parameter."""

    command: Dispatch
    parameters: int
    patches: Sequence[Patch]


class Kernels:
    """Launches on `stream`, for runs with so many `places`. One thread at a time may use it.

    After each `kernelParams` comes a pointer to the sizes of its buffers. CUDA does not read that
    far, and the simulator checks bounds by it.
    """

    def __init__(
        self, context: Context, stream: Stream, templates: Sequence[Template], places: int
    ) -> None:
        self._context, self.packed = context, list[PackedKernel]()
        commands = [x.command for x in templates if isinstance(x.command, Dispatch)]
        words = sum(3 * len(x.regions) + 2 for x in templates)
        block = np.zeros(words + sum(len(x.constants) for x in commands) // 8, np.uint64)
        self._block, base, start = block.data.cast("B"), block.ctypes.data, 0
        self._writes: list[tuple[Callable[..., None], int, int, int]] = []
        self._calls = []
        for command, (_, regions, fields) in zip(commands, templates, strict=True):
            struct_at = 8 * len(regions)
            patches = [Patch(8 * k, 8, x.place, x.start) for k, x in enumerate(regions)]
            for offset, size, number, addend in fields:
                patches.append(Patch(struct_at + offset, size, places + number, addend))
            for offset, size, word, addend in patches:
                self._writes.append((_WRITERS[size], start + offset, word, addend))
            sizes = start + struct_at + len(command.constants)
            self._block[start + struct_at : sizes] = command.constants
            pointers = [*range(base + start, base + start + struct_at + 1, 8), base + sizes]
            tail = [*(x.nbytes for x in regions), *pointers]
            struct.pack_into(f"<{len(tail)}Q", self._block, sizes, *tail)
            parameters, start = base + sizes + struct_at, sizes + 8 * len(tail)
            self.packed.append(PackedKernel(command, parameters, patches))
            grid = command.blocks, 1, 1, command.threads, 1, 1
            call = command.function.handle, *grid, 0, stream.handle, parameters, 0
            self._calls.append((call, command.label))

    def write(self, words: Sequence[int]) -> None:
        """Gives the parameters the values of a run."""
        block = self._block
        for write, offset, word, addend in self._writes:
            write(block, offset, words[word] + addend)

    def launch(self, words: Sequence[int]) -> None:
        """Queues the launches. CUDA copies their parameters at once."""
        api, block = self._context.api, self._block
        for write, offset, word, addend in self._writes:  # As `write` does, with one call fewer.
            write(block, offset, words[word] + addend)
        for call, label in self._calls:
            if status := api.cuLaunchKernel(*call)[0]:
                raise CallError(api, status, label)
