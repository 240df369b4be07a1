"""Drives one NVIDIA GPU through cupy."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpudsl.base import idle_memory, signals
from gpudsl.base.cache import Cache
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType, as_dtype
from gpudsl.base.errors import (
    DeviceUnavailable,
    GPUError,
    InvalidArgument,
    KernelFailed,
    Other,
    OutOfMemory,
    TransferFailed,
)
from gpudsl.graph.graph import Shape
from gpudsl.interpreters.cuda.blas import Blas
from gpudsl.interpreters.cuda.libraries import Libraries, arch_of
from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from gpudsl.interpreters.cuda.profiles import profile_of
from gpudsl.interpreters.gpu.backlog import MOST_BYTES
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall
from gpudsl.runtime.prebuilt import Built

# The runtime and the driver number their errors alike. These mean that a kernel went wrong
# (a bad address or instruction, a timeout, a trap), whichever later call reports them.
_KERNEL_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})
_NO_MEMORY, _BLAS_NO_MEMORY = 2, 3
_AFTER_A_FAULT = (  # On a real device.
    ". CUDA is unusable until the process ends. The fault may be in an earlier kernel:"
    " CUDA(debug=True) waits for each"
)

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_WIDEST_ACCESS = 16


class CUDADriver(Driver):
    """Memory is a flat `cupy.ndarray` of bytes, from cupy's pool.

    All work goes on the legacy default stream. That orders it with what cupy and torch do on their
    own default streams, and lets the pool reuse a dropped array with no wait.
    """

    def __init__(self, libraries: Libraries, device: int) -> None:
        self._cupy, self._nvrtc, cublas, self._owner = libraries
        self._device = device
        self._blas = Blas(cublas) if cublas else None
        cuda = self._cupy.cuda
        self._stream = cuda.Stream.null
        self._staged = 0  # Bytes uploaded since the last wait.
        self._errors = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        self._blas_errors = (cublas.CUBLASError,) if cublas else ()
        # cupy never unloads a module, so the same code must not be loaded again and again.
        self._loaded: Cache[list[Any]] = Cache(64)
        with self._calling(DeviceUnavailable, f"opening CUDA device {device}"):
            properties = cuda.runtime.getDeviceProperties(device)
        self.profile = replace(
            profile_of(arch_of(properties), properties["multiProcessorCount"]),
            most_threads=properties["maxThreadsPerBlock"],
            most_blocks=properties["maxGridSize"][0],
            blas=self._blas is not None,
        )
        if self._owner:  # The simulator has no pool.
            idle_memory.POOLS[f"cuda:{device}"] = partial(_free_idle, libraries, device)

    @contextmanager
    def _calling(self, kind: type[GPUError], what: str) -> Iterator[Any]:
        """Makes this device and its stream current, and turns cupy's errors into `GPUError`s.

        It yields the stream that the caller had current on this device.
        """
        if self._owner:
            self._owner.check()
        try:
            with self._cupy.cuda.Device(self._device):
                callers_stream = self._cupy.cuda.get_current_stream()
                try:  # The end of a `with` would not bring back a stream chosen by `use`.
                    self._stream.use()
                    yield callers_stream
                finally:
                    callers_stream.use()
        except MemoryError as error:
            raise OutOfMemory(f"{what}: {error}") from None
        except self._blas_errors as error:
            kind = OutOfMemory if error.status == _BLAS_NO_MEMORY else kind
            raise kind(f"{what}: {error}") from None
        except self._errors as error:
            message = f"{what}: {error}"
            if error.status in _KERNEL_FAULTS:
                raise KernelFailed(message + (_AFTER_A_FAULT if self._owner else "")) from None
            kind = OutOfMemory if error.status == _NO_MEMORY else kind
            raise Other(message, error.status) if kind is Other else kind(message) from None

    def allocate(self, nbytes: int) -> Any:
        with self._calling(Other, f"allocating {nbytes} bytes"):
            return self._cupy.empty(nbytes, np.uint8)

    def write(self, data: Array) -> Any:
        with self._calling(TransferFailed, f"uploading {data.nbytes} bytes"):
            # cupy does not wait, but keeps a pinned copy until the stream has reached the upload.
            if self._staged > MOST_BYTES:
                self._stream.synchronize()
                self._staged = 0
            self._staged += data.nbytes
            return self._cupy.array(data)

    def read(self, memory: Any, into: Array) -> None:
        with self._calling(TransferFailed, f"downloading {into.nbytes} bytes"):
            memory.get(out=into)
            self._staged = 0

    def build(self, source: str, names: Sequence[str], *, debug: bool) -> list[Any]:
        return self.load(self.binary(source, debug=debug), names)

    def compiler(self) -> str:
        return "NVRTC {1}.{2}".format(*self._nvrtc.nvrtcVersion())

    def binary(self, source: str, *, debug: bool) -> bytes:
        return compile_cubin(self._nvrtc, source, self.profile.arch, debug=debug)[0]

    def takes(self, built: Built) -> bool:
        return built.arch == self.profile.arch

    def load(self, binary: bytes, names: Sequence[str]) -> list[Any]:
        key = hashlib.sha256(binary).hexdigest()
        return list(self._loaded.get((key, *names), lambda: self._load(binary, key, names)))

    def _load(self, cubin: bytes, key: str, names: Sequence[str]) -> list[Any]:
        with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
            path = Path(folder, f"{key}.cubin")  # cupy takes one path to mean one module.
            path.write_bytes(cubin)
            with self._calling(KernelFailed, "loading CUDA kernels"):
                module = self._cupy.RawModule(path=str(path))
                return [module.get_function(name) for name in names]  # This reads the file.

    def submit(self, commands: Sequence[Dispatch | LibraryCall], *, debug: bool) -> None:
        for command in commands:
            label = command.label if isinstance(command, Dispatch) else "cuBLAS"
            with self._calling(KernelFailed, label):
                if isinstance(command, Dispatch):
                    _launch(command)
                else:
                    assert self._blas
                    self._blas.multiply(command)
                if debug:
                    self._stream.synchronize()

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Any, Shape, DType]:
        """The elements of a CUDA array from another library, as row-major memory.

        The memory is None for an empty array. It is the array's own, unless `copy` is set or the
        array is strided or not aligned.
        """
        what = f"taking a {type(obj).__name__} through DLPack"
        with self._calling(TransferFailed, what) as callers_stream:
            try:
                kind, device = obj.__dlpack_device__()
                if kind not in (_DLPACK_CUDA, _DLPACK_MANAGED):
                    raise InvalidArgument(f"{what}: it is not in CUDA memory")
                if kind == _DLPACK_CUDA:
                    self._check_device(device, what)
                # A producer makes our stream wait for its own. But cupy takes its own to be the
                # current one, which by now is ours.
                _order_streams(callers_stream, self._stream)
                array = self._cupy.from_dlpack(obj)
            except self._errors:
                raise
            except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
                raise InvalidArgument(f"{what}: {error}") from None
            shape, dtype = tuple(array.shape), as_dtype(array.dtype)
            if not array.size:
                return None, shape, dtype
            self._check_device(array.device.id, what)  # DLPack gives 0 for all managed memory.
            # As integers, a copy keeps every bit and needs no support for halves.
            array = array.view(f"u{dtype.itemsize}")
            if copy or not array.flags.c_contiguous or array.data.ptr % _WIDEST_ACCESS:
                array = array.copy()
                # The producer may change or reuse its memory as soon as this returns.
                if isinstance(obj, self._cupy.ndarray):
                    _order_streams(self._stream, callers_stream)
                else:  # DLPack does not say which stream it would do that on.
                    self._stream.synchronize()
            return array.reshape(-1).view(np.uint8), shape, dtype

    def _check_device(self, device: int, what: str) -> None:
        if device != self._device:
            raise InvalidArgument(
                f"{what}: it is on CUDA device {device}, and this session on {self._device};"
                f' move it, or use open_session("cuda", {device})'
            )


def _free_idle(libraries: Libraries, device: int) -> bool:
    """Frees the idle blocks of cupy's pools, which cupy does only when it runs out itself."""
    cupy, _, _, owner = libraries
    with signals.suppress(Exception):  # After a fork or a fault, the device can free nothing.
        assert owner
        owner.check()
        with cupy.cuda.Device(device):
            pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
            had_any = bool(pool.free_bytes() or pinned.n_free_blocks())
            pool.free_all_blocks()
            pinned.free_all_blocks()
            return had_any
    return False


def _order_streams(first: Any, then: Any) -> None:
    """Makes later work on `then` wait for the work now on `first`. The host does not wait."""
    if first != then:
        then.wait_event(first.record())


def _launch(command: Dispatch) -> None:
    buffers = [
        memory if nbytes == memory.size else memory[start : start + nbytes]
        for memory, start, nbytes, _ in command.buffers
    ]
    # cupy passes a NumPy array by value if it has exactly one element, of whatever size.
    constants = np.frombuffer(command.constants, f"V{len(command.constants)}")
    command.function((command.blocks,), (command.threads,), (*buffers, constants))
