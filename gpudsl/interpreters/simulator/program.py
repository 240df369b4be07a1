"""The simulator's interface: builds kernels, launches them, and allocates their memory."""

import ctypes
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.errors import DeviceUnavailable
from gpudsl.interpreters.simulator.errors import BuildError, Fault
from gpudsl.interpreters.simulator.glue import Interface, surround
from gpudsl.interpreters.simulator.native import Kind, Library, Report, Runtime
from gpudsl.interpreters.simulator.text import Language, Parameter
from gpudsl.interpreters.simulator.toolchain import Toolchain, compiler

_MOST_THREADS = 1024
_MOST_BLOCKS = 2**31 - 1
_ALIGNMENT = 256
# A huge number in every float and integer type. NaN could pass for a right answer.
_POISON = 0x7B


class _Built(NamedTuple):
    source: str
    language: Language
    unit: str
    toolchain: Toolchain
    runtime: Runtime
    library: Library


class Kernel:
    """A function that a grid of threads can run.

    Attributes:
        shared_bytes: The size of its shared arrays, with the padding that aligns them.
        most_threads: Its launch bound, if it declares one.
        value_bytes: For each parameter, its size, or None if it is a pointer.
        const: For each parameter, whether the kernel cannot write through it.
    """

    def __init__(self, built: _Built, interface: Interface) -> None:
        self.name, parameters, shared = interface
        self._built = built
        self._entry = built.library.address(f"sim_entry_{self.name}")
        length = 1 + len(parameters) + 3 * len(shared)
        table = iter(built.library.table(f"sim_table_{self.name}", length))
        self.most_threads = next(table) or None
        self._labels: list[ctypes.Array[ctypes.c_char]] = []
        self._parameters = [
            (parameter, parameter.constant, next(table), self._label(f"argument {parameter.name}"))
            for parameter in parameters
        ]
        self.value_bytes = [None if x.passed == "pointer" else n for x, _, n, _ in self._parameters]
        self.const = [parameter.constant for parameter in parameters]
        self.shared_bytes = 0
        self._shared: list[int] = []
        for array, size, element, alignment in zip(shared, table, table, table, strict=True):
            self.shared_bytes += -self.shared_bytes % alignment + size
            label = self._label(f"shared array {array.name}")
            self._shared += [alignment, size, element, Kind.SHARED, label]

    def _label(self, text: str) -> int:
        self._labels.append(ctypes.create_string_buffer(text.encode()))
        return ctypes.addressof(self._labels[-1])

    def launch(self, blocks: int, threads: int, arguments: Sequence[Array | bytes]) -> None:
        """Runs the kernel to its end. Launches from several threads are serialised.

        Args:
            blocks: The length of the grid.
            threads: The length of a block.
            arguments: In the order of CUDA's parameters or of Metal's buffer indices. A flat uint8
                array is a buffer with exactly those bounds, and bytes are passed by value.

        Raises:
            Fault: The launch or the kernel is at fault. No buffer has changed.
            MemoryError: There is no room for the copies and records that checking needs.
        """
        most = min(self.most_threads or _MOST_THREADS, _MOST_THREADS)
        if not (1 <= blocks <= _MOST_BLOCKS and 1 <= threads <= most):
            raise self._bad_launch(
                f"{blocks} blocks of {threads} threads, where it takes 1 to {_MOST_BLOCKS} blocks"
                f" of 1 to {most}"
            )
        if len(arguments) != len(self._parameters):
            raise self._bad_launch(f"{len(arguments)} arguments for {len(self._parameters)}")
        fields: list[int] = []
        arrays = []  # Keeps the memory alive, whatever another thread does to `arguments`.
        for given, (parameter, constant, size, label) in zip(
            arguments, self._parameters, strict=True
        ):
            arrays.append(array := self._memory(given, parameter, size))
            kind = Kind.WRITABLE if array.flags.writeable and not constant else Kind.READ_ONLY
            # An empty one has no address, or it could come between two that overlap.
            fields += [array.size and array.ctypes.data, array.size, size, kind, label]
        flush, fields = self._built.language == "metal", fields + self._shared
        if report := self._built.runtime.launch(self._entry, blocks, threads, flush, fields):
            raise self._fault(report)

    def _memory(self, given: Array | bytes, parameter: Parameter, size: int) -> Array:
        name, _, passed, _ = parameter
        if isinstance(given, bytes):
            if passed == "pointer" and self._built.language == "cuda":
                raise self._bad_launch(f"{name} takes a buffer, and was given bytes")
            if passed != "pointer" and len(given) != size:
                raise self._bad_launch(f"{name} takes {size} bytes, and was given {len(given)}")
            return np.frombuffer(given, np.uint8)
        if passed == "value":
            raise self._bad_launch(f"{name} takes {size} bytes, and was given a buffer")
        is_bytes = isinstance(given, np.ndarray) and given.dtype == np.uint8
        if not (is_bytes and given.ndim == 1 and given.flags.c_contiguous):
            raise self._bad_launch(f"{name} must be a flat, contiguous uint8 array")
        return given

    def _bad_launch(self, problem: str) -> Fault:
        return Fault(f"bad launch of {self.name}: {problem}")

    def _fault(self, report: Report) -> Fault:
        source, language, unit, toolchain, *_ = self._built
        line = report.line
        if report.offset:
            line = toolchain.line_of(report.offset, unit, source, language)
        message, lines = f"{report.kind} in {self.name}: {report.detail}", source.split("\n")
        if 0 < line <= len(lines):
            message += f"\n    line {line}: {lines[line - 1].strip()}"
        return Fault(message)


class Program(NamedTuple):
    """The kernels of one source, by name."""

    kernels: Mapping[str, Kernel]


@cache
def _tools(command: tuple[str, ...]) -> tuple[Toolchain, Runtime]:
    toolchain = Toolchain(command)
    try:
        return toolchain, Runtime(toolchain.runtime)
    except OSError as error:
        raise DeviceUnavailable(
            f"cannot load the simulator ({error}): `rm {toolchain.runtime}` has it built again"
        ) from None


def build(source: str, language: Language) -> Program:
    """Compiles all the kernels in `source`, in one run of the compiler.

    Raises:
        BuildError: The text is at fault, or the files of the build cannot be written.
        DeviceUnavailable: There is no working compiler.
    """
    if language not in ("cuda", "metal"):
        raise BuildError(f"the languages are cuda and metal, not {language!r}")
    unit, interfaces = surround(source, language)
    toolchain, runtime = _tools(tuple(compiler()))
    try:
        with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
            library = Library(toolchain.compile(Path(folder), unit, source, language))
    except OSError as error:
        raise BuildError(str(error)) from None
    built = _Built(source, language, unit, toolchain, runtime, library)
    return Program({x.name: Kernel(built, x) for x in interfaces})


def allocate(nbytes: int) -> Array:
    """Memory that is aligned as a GPU's is, and filled with a poison pattern.

    Raises:
        MemoryError: It would not fit in half the host's memory: a launch makes a copy.
    """
    if nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        raise MemoryError(f"cannot simulate a buffer of {nbytes} bytes on this host")
    memory = np.full(nbytes + _ALIGNMENT, _POISON, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]
