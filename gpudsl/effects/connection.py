"""One open device: its buffers, its compiled graphs and its failures, as typed errors."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpudsl.effects.interpreter import Device, DeviceInfo, Executable, Interpreter
from gpudsl.effects.memory import Allocation, Ledger
from gpudsl.graph.cache import Cache
from gpudsl.graph.casting import Array
from gpudsl.graph.dtypes import DType
from gpudsl.graph.errors import (
    DeviceUnavailable,
    GPUError,
    InvalidArgument,
    KernelFailed,
    Other,
    OutOfMemory,
    TransferFailed,
)
from gpudsl.graph.graph import Graph, Shape
from gpudsl.graph.node import HostData, Placeholder, Source

A = TypeVar("A")

# The graphs that a session keeps compiled, measured in steps. Each counts as 200 at least.
_CACHED_STEPS, _LEAST_STEPS = 200_000, 200

_ESCAPED = (
    "a tensor made from the arguments of a jit function is used outside its trace; "
    "to call one jit function from another, use its .fn"
)


def guarded(kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
    """Calls into an interpreter. Whatever goes wrong there becomes a `GPUError`."""
    try:
        return action(*args)
    except GPUError:
        raise
    except MemoryError as error:
        raise OutOfMemory(f"{what}: {str(error) or 'the allocation failed'}") from None
    except Exception as error:
        raise kind(f"{what}: {type(error).__name__}: {error}") from None


def devices_of(interpreter: Interpreter) -> list[DeviceInfo]:
    """The interpreter's devices. There is at least one."""
    found = guarded(DeviceUnavailable, f"listing {interpreter.name} devices", interpreter.devices)
    if not found:
        raise DeviceUnavailable(f"{interpreter.name} found no device")
    return list(found)


class Resident(Source):
    """Elements that live on a device. They keep its connection alive."""

    __slots__ = ("home",)

    def __init__(self, shape: Shape, dtype: DType, home: Connection) -> None:
        super().__init__(shape, dtype)
        self.home = home


class _Compiled(NamedTuple):
    executable: Executable
    sizes: list[int]  # Of each output, and then of the workspace.
    steps: int


class Connection:
    """An open device. A buffer is freed when its source is dropped or the connection closes."""

    closed = True  # Until __init__ has got as far as a device to close.

    def __init__(self, interpreter: Interpreter, device: int | None = None) -> None:
        self.name = interpreter.name
        ids = [info.id for info in devices_of(interpreter)]
        if device is not None and device not in ids:
            raise DeviceUnavailable(f"{self.name} has no device {device!r}; its devices are {ids}")
        chosen = ids[0] if device is None else device
        self.ledger = Ledger(interpreter.memory_limit)
        self._held: weakref.WeakKeyDictionary[Source, Allocation] = weakref.WeakKeyDictionary()
        self._caching = interpreter.cache
        self._compiled: Cache[_Compiled] = Cache(_CACHED_STEPS, lambda each: each.steps)
        self._device: Device = guarded(
            DeviceUnavailable, f"opening {self.name}", interpreter.open, chosen
        )
        self._open = [self._device]
        self.closed = False

    def close(self) -> None:
        """Frees every buffer and lets go of the device. Closing again does nothing."""
        self.closed = True
        self._held.clear()
        self._compiled.clear()
        with contextlib.suppress(IndexError):  # Of two threads, only one gets the device.
            guarded(Other, f"closing {self.name}", self._open.pop().close)

    def __del__(self) -> None:
        if not self.closed:
            with contextlib.suppress(Exception):
                self.close()

    def check_open(self) -> None:
        """Refuses use after `close`."""
        if self.closed:
            raise InvalidArgument(f"the {self.name} session is closed, and its tensors are freed")

    def adopt(self, source: Source) -> Resident:
        """The elements of `source`, resident here."""
        if isinstance(source, Resident) and source.home is self:
            self.check_open()
            return source
        return self._resident(source.shape, source.dtype, self._allocation(source))

    def upload(self, array: Array) -> Resident:
        """The elements of an array that nobody changes, resident here."""
        return self._resident(array.shape, array.dtype, self._send(array))

    def read(self, source: Resident) -> Array:
        """A host copy of elements that are resident here."""
        return self._receive(self._device.download, self._allocation(source), source.shape)

    def compute(
        self, graph: Graph, inputs: Sequence[Source | Array], scalars: Sequence[Any]
    ) -> list[Resident]:
        """Runs `graph` and keeps its outputs here."""
        made = zip(graph.outputs, self._launch(graph, inputs, scalars), strict=True)
        return [self._resident(*graph.steps[at][2:], each) for at, each in made]

    def fetch(
        self, graph: Graph, inputs: Sequence[Source | Array], scalars: Sequence[Any]
    ) -> list[Array]:
        """Runs `graph` and hands its outputs to the host."""
        made = zip(graph.outputs, self._launch(graph, inputs, scalars), strict=True)
        return [self._receive(self._device.take, each, graph.steps[at].shape) for at, each in made]

    def _resident(self, shape: Shape, dtype: DType, allocation: Allocation) -> Resident:
        resident = Resident(shape, dtype, self)
        self._held[resident] = allocation
        if self.closed:  # Another thread closed it while the buffer was being made.
            self._held.clear()
            self.check_open()
        return resident

    def _send(self, array: Array) -> Allocation:
        self.check_open()
        (made,) = self.ledger.reserve([array.nbytes])
        made.buffer = guarded(TransferFailed, f"upload to {self.name}", self._device.upload, array)
        return made

    def _receive(self, method: Callable[[Any], Array], held: Allocation, shape: Shape) -> Array:
        array = np.asarray(
            guarded(TransferFailed, f"download from {self.name}", method, held.buffer)
        )
        if array.size != math.prod(shape):
            raise TransferFailed(f"{self.name} gave {array.size} elements for shape {shape}")
        return array if array.shape == shape else array.reshape(shape)

    def _allocation(self, source: Source) -> Allocation:
        """The buffer for `source` here. Elements from elsewhere are copied over once."""
        held = self._held.get(source)
        self.check_open()
        if isinstance(source, Resident):
            source.home.check_open()
        if held is None:
            held = self._held[source] = self._send(on_host(source, copy=False))
        return held

    def _compile(self, graph: Graph) -> _Compiled:
        executable = guarded(
            KernelFailed, f"compiling for {self.name}", self._device.compile, graph
        )
        sizes = [graph.steps[at].nbytes for at in graph.outputs] + [executable.workspace_bytes]
        return _Compiled(executable, sizes, max(len(graph.steps), _LEAST_STEPS))

    def _launch(
        self, graph: Graph, inputs: Sequence[Source | Array], scalars: Sequence[Any]
    ) -> list[Allocation]:
        self.check_open()
        if Placeholder in map(type, scalars):
            raise InvalidArgument(_ESCAPED)
        if self._caching:
            executable, sizes, _ = self._compiled.get(graph, lambda: self._compile(graph))
        else:
            executable, sizes, _ = self._compile(graph)
        held = [
            self._allocation(each) if isinstance(each, Source) else self._send(each)
            for each in inputs
        ]
        *outputs, _workspace = self.ledger.reserve(sizes)
        arguments = [each.buffer for each in held]
        buffers = guarded(
            KernelFailed, f"running on {self.name}", executable.run, arguments, scalars
        )
        if len(buffers) != len(outputs):
            raise KernelFailed(f"{self.name} gave {len(buffers)} outputs for {len(outputs)}")
        for allocation, buffer in zip(outputs, buffers, strict=True):
            allocation.buffer = buffer
        return outputs


def on_host(source: Source, *, copy: bool) -> Array:
    """The elements of `source` as an array. With `copy` it is one that nobody else holds."""
    if isinstance(source, Resident):
        return source.home.read(source)
    if isinstance(source, HostData):
        return source.array.copy() if copy else source.array
    raise InvalidArgument(_ESCAPED)


def own_connection(interpreter: Interpreter) -> Connection:
    """The connection that an interpreter uses when no session is named."""
    state = vars(interpreter)
    found: Connection = state.get("_own_connection") or state.setdefault(
        "_own_connection", Connection(interpreter)
    )
    return found
