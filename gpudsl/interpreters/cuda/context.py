"""A CUDA device's primary context and gpudsl's stream in it, under which every call is made."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gpudsl.base.casting import Array
from gpudsl.base.errors import DeviceUnavailable, GPUError, KernelFailed, Other, OutOfMemory
from gpudsl.interpreters.cuda.libraries import Libraries
from gpudsl.interpreters.gpu.loading import Locking

A = TypeVar("A")

# The runtime and the driver number their errors alike. These mean that a kernel went wrong
# (a bad address or instruction, a timeout, a trap), whichever later call reports them.
KERNEL_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})
NO_MEMORY, _BLAS_NO_MEMORY = 2, 3
_LEGACY_STREAM = 1
_AFTER_A_FAULT = (  # On a real device.
    ". CUDA is unusable until the process ends. The fault may be in an earlier kernel:"
    " CUDA(debug=True) waits for each"
)


class CallError(Exception):
    """A call of the driver API has returned `status`. `what` says more exactly what was tried."""

    def __init__(self, api: Any, status: Any, what: str = "") -> None:
        text = api.cuGetErrorString(status)[1] or b"unknown error"
        super().__init__(f"{text.decode(errors='replace')} (CUDA error {int(status)})")
        self.status, self.what = int(status), what


class Context(Locking):
    """It is made on first use, since a context takes hundreds of megabytes of its device.

    The stream is a blocking one, so it is ordered with the legacy default stream, on which cupy and
    torch work unless they are told otherwise.

    Attributes:
        api: `cuda.bindings.driver`.
        stream: Its handle for the stream.
        cupy_stream: cupy's.
        lent: The other libraries' arrays that are being used in place.
    """

    def __init__(self, libraries: Libraries, device: int) -> None:
        super().__init__()
        self.cupy, self.api, _, cublas, self._owner = libraries
        self.device = device
        cuda = self.cupy.cuda
        self._current_stream = cuda.get_current_stream
        self._blas_errors = (cublas.CUBLASError,) if cublas else ()
        self.errors = (CallError, cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        self._failures: tuple[type[Exception], ...] = MemoryError, *self.errors, *self._blas_errors
        self._handle: Any = None
        self._address = 0  # Of the context.
        self.stream: Any = None
        self.cupy_stream: Any = None
        self.lent: set[weakref.ref[Any]] = set()
        self._fence: Any = None
        self._releases: dict[weakref.ref[Any], Callable[[], None]] = {}
        self._dropped: list[weakref.ref[Any]] = []

    def _reset_lock(self) -> None:
        super()._reset_lock()
        self._is_ready = False  # So a forked child comes to `open`, which checks the process.

    def check(self, result: tuple[Any, ...]) -> Any:
        """The value, if any, that follows the status in what a call of `api` has returned."""
        if result[0]:
            raise CallError(self.api, result[0])
        return result[-1]

    def call(self, kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
        """Calls `action` with the context and the stream current, and types its errors.

        The caller's are put back. That includes having none, which `cudaSetDevice` cannot restore,
        except on device 0: to CUDA's runtime, no context means that device anyway.
        """
        if not self._is_ready:
            self.open()
        api = self.api
        previous = api.cuCtxGetCurrent()[1]
        is_current = (address := int(previous)) == self._address
        try:
            if not is_current and (status := api.cuCtxSetCurrent(self._handle)[0]):
                raise CallError(api, status)
            callers_stream = self._current_stream(self.device)
            try:  # The end of a `with` would not bring back a stream chosen by `use`.
                self.cupy_stream.use()
                return action(*args)
            finally:
                callers_stream.use()
        except self._failures as error:
            raise self._typed(kind, what, error) from None
        finally:
            if not is_current and (self.device or address):
                api.cuCtxSetCurrent(previous)

    def alone(self, kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
        """Like `call`, while no other thread is in this method."""
        with self._lock:
            return self.call(kind, what, action, *args)

    def open(self) -> None:
        """Makes the context and the stream, unless they exist."""
        if self._owner:
            self._owner.check()
        with self._lock:
            try:
                if self.stream is None:
                    self._start()
            except self.errors as error:
                raise DeviceUnavailable(f"opening CUDA device {self.device}: {error}") from None
            self._is_ready = True

    def _start(self) -> None:
        api = self.api
        self.check(api.cuInit(0))
        device = self.check(api.cuDeviceGet(self.device))
        self._handle = self.check(api.cuDevicePrimaryCtxRetain(device))
        self._address, previous = int(self._handle), self.check(api.cuCtxGetCurrent())
        try:
            self.check(api.cuCtxSetCurrent(self._handle))
            self.cupy_stream = self.cupy.cuda.Stream(non_blocking=False)
        finally:
            api.cuCtxSetCurrent(previous)
        self.stream = api.CUstream(self.cupy_stream.ptr)

    def _typed(self, kind: type[GPUError], what: str, error: Any) -> GPUError:
        message = f"{getattr(error, 'what', '') or what}: {error}"
        if isinstance(error, MemoryError):
            return OutOfMemory(message)
        if isinstance(error, self._blas_errors):
            return (OutOfMemory if error.status == _BLAS_NO_MEMORY else kind)(f"cuBLAS: {error}")
        if error.status in KERNEL_FAULTS:
            return KernelFailed(message + (_AFTER_A_FAULT if self._owner else ""))
        if error.status == NO_MEMORY:
            return OutOfMemory(message)
        return Other(message, error.status) if kind is Other else kind(message)

    def wait(self) -> None:
        """Waits for the stream."""
        self.check(self.api.cuStreamSynchronize(self.stream))

    def download(self, address: int, into: Array) -> None:
        """Copies from a device address to a contiguous array, after all earlier work."""
        api, stream = self.api, self.stream
        try:
            copied = api.cuMemcpyDtoHAsync(into.ctypes.data, address, into.nbytes, stream)
        finally:  # The copy may be under way, and an interrupt would free the array beneath it.
            waited = api.cuStreamSynchronize(stream)
        self.check(copied)
        self.check(waited)

    def callers_stream(self) -> Any:
        """The stream that cupy has current on this device."""
        self.open()
        return self._current_stream(self.device)

    def note_lent(self, array: object) -> None:
        """Puts `array` in `lent` for as long as it lives."""
        self._fence = self._fence or self.new_event()
        self.lent.add(weakref.ref(array, self.lent.discard))

    def fence(self) -> None:
        """Makes later work on every blocking stream wait for ours, as a lender's must.

        Anything on the legacy default stream does that.
        """
        self.check(self.api.cuEventRecord(self._fence, self.api.CUstream(_LEGACY_STREAM)))

    def new_event(self) -> Any:
        """An event that records no time."""
        return self.check(self.api.cuEventCreate(self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def release_after(self, owner: object, release: Callable[[], None]) -> None:
        """Has `collect` call `release`, once `owner` has been dropped.

        Dropping runs no Python, which would lose an exception from a signal handler.
        """
        self._releases[weakref.ref(owner, self._dropped.append)] = release

    def collect(self) -> bool:
        """Releases what has been dropped, if anything has. It first waits for work that uses it."""
        if not self._dropped:
            return False
        with self._lock:  # Nothing is launched meanwhile.
            self.wait()
            while self._dropped:
                self._releases.pop(self._dropped.pop())()
        return True
