"""The protocol that every interpreter implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from inspect import signature
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import F64, DType, real_dtypes
from gpudsl.base.errors import InvalidArgument, Unsupported
from gpudsl.graph.compatibility import with_single_result_calls
from gpudsl.graph.graph import Aliases, Graph, Shape
from gpudsl.reports.plan import Plan
from gpudsl.reports.profile import KernelTime
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.dlpack import HOST

# The attribute in which an interpreter keeps its connections that no session owns. Not pickled.
CONNECTIONS = "_connections"

# Which host arrays that are not row-major an interpreter reads through views of their memory, and
# not from a copy. A `compact` one spans no more memory than its copy would take.
Views: TypeAlias = Literal["none", "compact", "all"]


class Deviation(Enum):
    """A way in which a device may depart from the semantics. The value says how."""

    FLUSHES_SUBNORMALS = (
        "A subnormal float32 or bfloat16 operand, intermediate value or result may be taken as a "
        "zero of its sign."
    )
    FLUSHES_FLOAT64_SUBNORMALS = "The same holds of a subnormal float64."
    ROUNDS_DIVISION = "In float32, division is within 2.5 ulp and sqrt within 3 ulp."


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


Timed: TypeAlias = tuple[Sequence[Any], Sequence[KernelTime]]
Queued: TypeAlias = tuple[list[Any], Callable[[], None] | None]
Queue: TypeAlias = Callable[[Sequence[Any], Sequence[np.generic]], Queued]


class PackedInput(NamedTuple):
    """A copy of an input in another `layout`. `pack` makes its `nbytes` from the input's buffer."""

    input: int
    input_bytes: int
    layout: Hashable
    nbytes: int
    pack: Callable[[Any], Any]


class Prepacking(NamedTuple):
    """The `inputs` that a run packs, and the executable that is `given` copies of them instead.

    It still packs those for which it is given None.
    """

    inputs: Sequence[PackedInput]
    given: Callable[[Sequence[Any | None]], "Executable"]


class Executable(NamedTuple):
    """A graph that is ready to run.

    Attributes:
        run: Takes a buffer for each `Input` and a scalar for each `Parameter`, and changes none
            of them. Gives one new buffer for each output. Any thread may call it.
        workspace_bytes: What a run allocates besides its outputs.
        dtypes: How each output is stored, if any is narrower than the graph says.
        timed: Like `run`, but gives the outputs and a `KernelTime` for each kernel.
        cached: Whether it was found in a cache of the interpreter's own.
    """

    run: Callable[[Sequence[Any], Sequence[np.generic]], Sequence[Any]]
    workspace_bytes: int = 0
    dtypes: Sequence[DType] | None = None
    timed: Callable[[Sequence[Any], Sequence[np.generic]], Timed] | None = None
    cached: bool = False


class Device(ABC):
    """An open device. A buffer is any object that frees its memory when it is dropped.

    Methods report failure by raising a `GPUError`. Any other exception is turned into one.
    """

    _updates_in_place = False  # Whether to give `_compile_in_place` an `InPlaceGraph`.
    _copies_uploads = False  # Whether `upload` gives memory that nothing else refers to.

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """A buffer with the elements of a row-major array, which may be kept but not changed."""

    @abstractmethod
    def download(self, buffer: Any) -> Array:
        """A new array with the elements of `buffer`."""

    def take(self, buffer: Any) -> Array:
        """Like `download`, for an output that is never used again and so need not be copied."""
        return self.download(buffer)

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Any, Shape, DType]:
        """A buffer, shape and dtype for another library's array on this device, through DLPack.

        Without `copy` the buffer may be the array's own memory, which it then keeps alive.
        """
        raise Unsupported("this device cannot take arrays through DLPack")

    def share(self, other: "Device", buffer: Any) -> Any | None:
        """`other`'s buffer as one of this device's, or None if it must be copied through the host.

        The result must stay valid after `other` closes.
        """
        return None

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Prepares `graph`. Raising `Unsupported` hands it to the next interpreter of a list."""

    def _compile_in_place(self, graph: Graph) -> tuple[Executable, Aliases]:
        """Like `compile`, with each input that a run overwrites and the output that it becomes."""
        return self.compile(graph), ()

    def _is_prebuilt(self, graph: Graph) -> bool:
        """Whether a bundle has brought code for `graph`."""
        return False

    def _prepacking(self, executable: Executable) -> Prepacking | None:
        """The packing that `executable` need not repeat for a resident input."""
        return None

    def _queueing(self, executable: Executable) -> Queue | None:
        """Like its `run`, but with no wait for the device to check the indices.

        Beside the outputs it gives None, or a function that waits and raises what `run` would have.
        """
        return None

    def _dlpack_device(self) -> tuple[int, int]:
        """The DLPack device of what `_export` gives."""
        return HOST

    def _export(self, buffer: Any, shape: Shape, dtype: DType) -> Any | None:
        """The memory of `buffer` as a DLPack producer, which on the host is a NumPy array."""
        return None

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

    def _export(self, buffer: Any, shape: Shape, dtype: DType) -> Array | None:
        if type(self).download is not HostDevice.download or not buffer.flags.c_contiguous:
            return None
        view: Array = buffer.reshape(shape).view()
        view.flags.writeable = False
        return view


class Interpreter(ABC):
    """Gives programs their meaning on one kind of device.

    Attributes:
        name: What `active_backend` gives.
        memory_limit: The most bytes that one session may have live, or None.
        cache: Whether a session keeps what it has compiled.
        float64: False has the runtime take float64 out of each graph, or else refuse it, by the
            rules for a device that lacks the type.
        multi_result_calls: Whether it runs a `Call` that has several results. If not, it is given
            a call for each result instead.
        complex_numbers: Whether it takes complex arrays and graphs. If not, it is given each such
            array as a vector of its real and imaginary parts, and graphs that work on those.
    """

    name: str
    memory_limit: int | None = None
    cache: bool = True
    float64: bool = True
    multi_result_calls: bool = False
    complex_numbers: bool = False
    _views: Views = "none"

    def __init__(
        self, *, cache: bool = True, memory_limit: int | None = None, float64: bool = True
    ) -> None:
        if memory_limit is not None and integer("memory_limit", memory_limit) < 0:
            raise InvalidArgument(f"memory_limit must not be negative, as {memory_limit} is")
        self.cache = bool(cache)
        self.memory_limit = memory_limit
        if not isinstance(float64, bool | np.bool_):
            raise InvalidArgument(f"float64 must be True or False, not {float64!r}")
        if not float64:  # Else a subclass without this option would show it in its `repr`.
            self.float64 = False

    @abstractmethod
    def devices(self) -> list[DeviceInfo]:
        """The devices present. The first is the default. May raise `DeviceUnavailable`."""

    @abstractmethod
    def open(self, device: int) -> Device:
        """Opens the device with this id."""

    def dtypes(self) -> frozenset[DType]:
        """The real types that the default device has. Only float64 may be missing.

        A device has the complex types whose parts it has.
        """
        return frozenset(real_dtypes()) - (set() if self.float64 else {F64})

    def deviations(self) -> frozenset[Deviation]:
        """The ways in which the default device may depart from the semantics."""
        return frozenset()

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        """How `graph` would run, on this machine or on the architecture named."""
        raise Unsupported(f"{self.name} does not describe its plans")

    def _has_hardware(self, reason: str) -> bool:
        """Whether the machine has this kind of device, though it is unavailable for `reason`."""
        return False

    def _views_within_limit(self) -> Views:
        """`_views`, without those whose gaps would count against `memory_limit`."""
        return "compact" if self._views == "all" and self.memory_limit is not None else self._views

    def _graph_adapter(self) -> Callable[[Graph], Graph]:
        """What puts a graph in the form that this interpreter takes. It does not hold `self`."""
        return (lambda graph: graph) if self.multi_result_calls else with_single_result_calls

    def __repr__(self) -> str:
        """Leaves out the options that have their defaults."""
        defaults = {f"{x.name}={x.default!r}" for x in signature(type(self)).parameters.values()}
        options = (f"{key}={value!r}" for key, value in self.__getstate__().items())
        return f"{type(self).__name__}({', '.join(x for x in options if x not in defaults)})"

    def __getstate__(self) -> dict[str, Any]:
        """The options. A copy opens a session of its own."""
        return {key: value for key, value in vars(self).items() if key != CONNECTIONS}
