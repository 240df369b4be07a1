"""The protocol of a GPU's driver: it allocates, copies, builds and launches, and plans nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import Unsupported
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.lower.library_calls import Job
from gpudsl.compiler.schedule.gpu.library import Gemm
from gpudsl.graph.graph import Shape
from gpudsl.runtime.prebuilt import Built


class Span(NamedTuple):
    """Part of an allocation. It is not empty, and starts at a multiple of `DeviceSpec.alignment`.

    `written` says that a command may change it, even after an earlier submission has filled it.
    """

    memory: Any
    start: int
    nbytes: int
    written: bool = False


class Dispatch(NamedTuple):
    """One launch of a kernel, on a one-dimensional grid.

    Attributes:
        function: From `Driver.build`.
        buffers: The kernel's first parameters.
        constants: The struct that is its last parameter: a whole number of 8 bytes, and not empty.
        label: Names the kernel in an error.
    """

    function: Any
    blocks: int
    threads: int
    buffers: Sequence[Span]
    constants: bytes
    label: str


class LibraryCall(NamedTuple):
    """One call of a vendor's library, for a driver whose profile has `blas` or `solvers`."""

    gemm: Gemm | Job
    left: Span
    right: Span
    result: Span


class Region(NamedTuple):
    """A `Span` that starts `start` bytes after one of the places that each run supplies."""

    place: int
    start: int
    nbytes: int
    written: bool


class Field(NamedTuple):
    """`size` bytes of a kernel's constants, which hold one of a run's numbers plus `addend`."""

    offset: int
    size: int
    number: int
    addend: int = 0


class Template(NamedTuple):
    """A command that lacks the buffers and scalars of a run."""

    command: Dispatch | Gemm | Job
    regions: Sequence[Region]
    fields: Sequence[Field] = ()


# Submits commands, given the allocation of each place, its offset in that, and the numbers.
Prepared: TypeAlias = Callable[[Sequence[Any], Sequence[int], Sequence[int]], None]


class Driver(ABC):
    """One device, which all sessions and threads share for the life of the process.

    Memory is any object that frees its bytes once it is dropped and no command needs it.
    Methods report failure by raising a `GPUError`.

    Attributes:
        largest_allocation: The most bytes that `allocate` takes, if the device has such a limit.
    """

    profile: DeviceSpec
    largest_allocation: int | None = None

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Allocates memory. `nbytes` is above zero."""

    def allocate_each(self, sizes: Sequence[int]) -> list[Any]:
        """What `allocate` gives for each size."""
        return list(map(self.allocate, sizes))

    @abstractmethod
    def write(self, data: Array) -> Any:
        """Memory with a copy of `data`, which is flat, uint8, not empty and perhaps read-only."""

    @abstractmethod
    def read(self, memory: Any, into: Array) -> None:
        """Waits for what has been submitted, and copies all of `memory` to a flat uint8 array."""

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Any, Shape, DType]:
        """The memory, shape and dtype of another library's array on this device."""
        raise Unsupported("this device cannot take arrays through DLPack")

    def export(self, memory: Any, shape: Shape, dtype: DType) -> Any | None:
        """An object with `__dlpack__` and `__dlpack_device__` for this memory, if there can be one.

        It keeps the memory alive, and makes a consumer's stream wait for what has been submitted.
        `memory` is None for an empty array.
        """
        return None

    @abstractmethod
    def build(self, source: str, names: Sequence[str], *, debug: bool) -> list[Any]:
        """Compiles `source` once, with exact arithmetic, and gives the kernels named."""

    def compiler(self) -> str | None:
        """The compiler's name and version, under which `binary` is cached on disk, or None."""
        return None

    def binary(self, source: str, *, debug: bool) -> bytes:
        """Compiles `source` to what `load` takes. Together they do what `build` does."""
        raise Unsupported("this device compiles its kernels by itself")

    def takes(self, built: Built) -> bool:
        """Whether `load` may be given the binary of this bundle."""
        return False

    def load(self, binary: bytes, names: Sequence[str]) -> list[Any]:
        """Loads a binary, and gives the kernels named."""
        raise Unsupported("this device compiles its kernels by itself")

    @abstractmethod
    def submit(self, commands: Sequence[Dispatch | LibraryCall], *, debug: bool) -> None:
        """Runs commands in order, after all earlier ones. It need not wait for them.

        With `debug` it waits for each in turn, so that a failure names the one at fault.
        """

    def prepare(self, templates: Callable[[], Iterable[Template]], places: int) -> Prepared | None:
        """A quicker way than `submit` to run these commands again and again, if there is one.

        Each call of `templates` lists them. A run supplies this many `places`.
        """
        return None
