"""The protocol that every interpreter implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpudsl.graph.casting import Array
from gpudsl.graph.errors import InvalidArgument, Unsupported
from gpudsl.graph.graph import Graph
from gpudsl.graph.plan import Plan
from gpudsl.tensor.arguments import integer


@dataclass(frozen=True)
class DeviceInfo:
    """A device that an interpreter can open.

    Attributes:
        id: What `open_session` takes as `device`.
        backend: The interpreter's name.
        name: The hardware's name.
        unified_memory: Whether the device shares the host's memory.
    """

    id: int
    backend: str
    name: str
    unified_memory: bool


class Executable(NamedTuple):
    """A graph that is ready to run.

    Attributes:
        run: Takes a buffer for each `Input` and a scalar for each `Parameter`, and changes none
            of them. Gives one new buffer for each output. Any thread may call it.
        workspace_bytes: What a run allocates besides its outputs.
    """

    run: Callable[[Sequence[Any], Sequence[np.generic]], Sequence[Any]]
    workspace_bytes: int = 0


class Device(ABC):
    """An open device. A buffer is any object that frees its memory when it is dropped.

    Methods report failure by raising a `GPUError`. Any other exception is turned into one.
    """

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """A buffer with the elements of a row-major array, which may be kept but not changed."""

    @abstractmethod
    def download(self, buffer: Any) -> Array:
        """A new array with the elements of `buffer`."""

    def take(self, buffer: Any) -> Array:
        """Like `download`, for an output that is never used again and so need not be copied."""
        return self.download(buffer)

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Prepares `graph`. Raising `Unsupported` hands it to the next interpreter of a list."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the device. Called once, after its buffers have been dropped."""


class HostDevice(Device):
    """A device whose buffers are NumPy arrays, which leaves only `compile` to write."""

    def upload(self, array: Array) -> Array:
        return array

    def download(self, buffer: Array) -> Array:
        return buffer.copy()

    def take(self, buffer: Array) -> Array:
        return buffer


class Interpreter(ABC):
    """Gives programs their meaning on one kind of device.

    Attributes:
        name: What `active_backend` gives.
        memory_limit: The most bytes that one session may have live, or None.
        cache: Whether a session keeps what it has compiled.
    """

    name: str
    memory_limit: int | None = None
    cache: bool = True

    def __init__(self, *, cache: bool = True, memory_limit: int | None = None) -> None:
        if memory_limit is not None and integer("memory_limit", memory_limit) < 0:
            raise InvalidArgument(f"memory_limit must not be negative, as {memory_limit} is")
        self.cache = bool(cache)
        self.memory_limit = memory_limit

    @abstractmethod
    def devices(self) -> list[DeviceInfo]:
        """The devices present. The first is the default. May raise `DeviceUnavailable`."""

    @abstractmethod
    def open(self, device: int) -> Device:
        """Opens the device with this id."""

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        """How `graph` would run, on this machine or on the architecture named."""
        raise Unsupported(f"{self.name} does not describe its plans")

    def __repr__(self) -> str:
        options = (f"{key}={value!r}" for key, value in self.__getstate__().items())
        return f"{type(self).__name__}({', '.join(options)})"

    def __getstate__(self) -> dict[str, Any]:
        """The options. A copy opens a session of its own."""
        return {key: value for key, value in vars(self).items() if key != "_own_connection"}
