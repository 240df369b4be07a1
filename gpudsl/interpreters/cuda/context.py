"""A CUDA device's primary context, under which every call is made on the thread's own stream."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from gpudsl.base.casting import Array
from gpudsl.base.errors import DeviceUnavailable, GPUError, KernelFailed, Other, OutOfMemory
from gpudsl.base.threads import CURRENT
from gpudsl.interpreters.cuda.libraries import Libraries
from gpudsl.interpreters.cuda.status import KERNEL_FAULTS, NO_MEMORY, CallError, check
from gpudsl.interpreters.cuda.streams import Stream, Streams
from gpudsl.interpreters.gpu.loading import Locking

A = TypeVar("A")

_BLAS_NO_MEMORY = 3
_AFTER_A_FAULT = (  # On a real device.
    ". CUDA is unusable until the process ends. The fault may be in an earlier kernel:"
    " CUDA(debug=True) waits for each"
)


class Context(Locking):
    """It is made on first use, since a context takes hundreds of megabytes of its device.

    Its lock is held to queue launches, and never to copy or to wait for a stream.

    Attributes:
        api: `cuda.bindings.driver`.
        check: Gives the value in what a call of `api` has returned, or raises `CallError`.
        streams: It exists once `is_open`.
        downloads: The stream and the block of each download in progress, by a lock that it holds.
    """

    streams: Streams

    def __init__(self, libraries: Libraries, device: int) -> None:
        self.is_open = False
        super().__init__()
        self.cupy, self.api, _, cublas, self._owner, _ = libraries
        self.device, self.check = device, partial(check, self.api)
        cuda = self.cupy.cuda
        self._current_stream = cuda.get_current_stream
        self._blas_errors = (cublas.CUBLASError,) if cublas else ()
        self.errors = (CallError, cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        self._failures: tuple[type[Exception], ...] = MemoryError, *self.errors, *self._blas_errors
        self._handle: Any = None
        self._address = 0  # Of the context.
        self._releases: dict[weakref.ref[Any], Callable[[], None]] = {}
        self._dropped: list[weakref.ref[Any]] = []
        # Each release that is due once every stream has run up to some tick.
        self.retiring: deque[tuple[list[tuple[Stream, int]], Callable[[], None]]] = deque()

    def _reset_lock(self) -> None:
        super()._reset_lock()
        self._is_ready = False  # So a forked child comes to `open`, which checks the process.
        self.downloads: dict[Any, tuple[Stream, object]] = {}
        if self.is_open:
            self.streams.forget_threads()

    def call(self, kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
        """Calls `action` with this thread's stream and then `args`, and types its errors.

        The context and the stream are current meanwhile, and then the caller's are put back. That
        includes having none, which `cudaSetDevice` cannot restore, except on device 0: to CUDA's
        runtime, no context means that device anyway.
        """
        if not self._is_ready:
            self.open()
        api = self.api
        previous = api.cuCtxGetCurrent()[1]
        is_current = (address := int(previous)) == self._address
        try:
            if not is_current and (status := api.cuCtxSetCurrent(self._handle)[0]):
                raise CallError(api, status)
            if (worker := CURRENT.worker) is None:
                stream = self.streams.default
            elif (leased := self.streams.leases.get(worker)) is not None:
                stream = leased
            else:
                with self._lock:
                    stream = self.streams.lease(worker)
            callers_stream = self._current_stream(self.device)
            try:  # The end of a `with` would not bring back a stream chosen by `use`.
                stream.cupy_stream.use()
                return action(stream, *args)
            finally:
                callers_stream.use()
        except self._failures as error:
            raise self._typed(kind, what, error) from None
        finally:
            if not is_current and (self.device or address):
                api.cuCtxSetCurrent(previous)

    def alone(self, kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
        """Like `call`, with the context locked."""
        with self._lock:
            return self.call(kind, what, action, *args)

    def open(self) -> None:
        """Makes the context and the default stream, unless they exist."""
        if self._owner:
            self._owner.check()
        with self._lock:
            try:
                if not self.is_open:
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
            self.streams = Streams(api, self.cupy)
        finally:
            api.cuCtxSetCurrent(previous)
        self.is_open = True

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

    def wait(self, stream: Stream) -> None:
        """Waits for what has been queued on `stream`."""
        with self._lock:
            tick = stream.ticks
        self.check(self.api.cuStreamSynchronize(stream.handle))
        stream.done = max(stream.done, tick)

    def wait_for_all(self) -> None:
        """Waits for what has been queued on every stream."""
        for stream in self.streams.all():
            self.wait(stream)

    def download(self, stream: Stream, address: int, into: Array) -> None:
        """Copies from a device address to a contiguous array, after the work on `stream`."""
        api = self.api
        try:
            copied = api.cuMemcpyDtoHAsync(into.ctypes.data, address, into.nbytes, stream.handle)
        finally:  # The copy may be under way, and an interrupt would free the array beneath it.
            waited = api.cuStreamSynchronize(stream.handle)
        self.check(copied)
        self.check(waited)

    def callers_stream(self) -> Any:
        """The stream that cupy has current on this device."""
        self.open()
        return self._current_stream(self.device)

    def release_after(self, owner: object, release: Callable[[], None]) -> None:
        """Has `collect` call `release`, once `owner` has been dropped.

        Dropping runs no Python, which would lose an exception from a signal handler.
        """
        self._releases[weakref.ref(owner, self._dropped.append)] = release

    def collect(self) -> bool:
        """Releases what has been dropped, and says whether it released anything. It does not wait.

        Queued work may still use such a thing, so it stays until all that was queued has run.
        """
        if not (self._dropped or self.retiring):
            return False
        is_any = False
        with self._lock:
            while self._release_next():  # A graph that is released may drop its modules.
                is_any = True
        return is_any

    def _release_next(self) -> bool:
        while self._dropped:
            release = self._releases.pop(self._dropped.pop())
            self.retiring.append(([(x, x.ticks) for x in self.streams.all()], release))
        if is_due := self.retiring and all(x.has_run(tick) for x, tick in self.retiring[0][0]):
            self.retiring.popleft()[1]()
        return bool(is_due)
