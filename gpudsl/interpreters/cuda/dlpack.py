"""Takes other libraries' CUDA arrays, and gives them gpudsl's, by DLPack's stream protocol."""

import math
from typing import Any

import numpy as np

from gpudsl.base.dtypes import DType, as_dtype
from gpudsl.base.errors import InvalidArgument, TransferFailed
from gpudsl.graph.graph import Shape
from gpudsl.interpreters.cuda.context import Context

_CUDA, _MANAGED = 2, 13  # DLDeviceType
_VERSION = (1, 0)
_WIDEST_ACCESS = 16


class _Loan:
    """Keeps an array alive. Unlike the array, it can be hashed."""

    def __init__(self, array: Any) -> None:
        self.array = array


def borrow(context: Context, obj: Any, *, copy: bool) -> tuple[Any, Shape, DType]:
    """The elements of a CUDA array from another library, as row-major memory.

    The memory is None for an empty array. It is the array's own, unless `copy` is set or the array
    is strided or not aligned.
    """
    what, cuda = f"taking a {type(obj).__name__} through DLPack", context.cupy.cuda

    def check_device(device: int) -> None:
        if device != context.device:
            raise InvalidArgument(
                f"{what}: it is on CUDA device {device}, and this session on {context.device};"
                f' move it, or use open_session("cuda", {device})'
            )

    def take(callers_stream: Any) -> tuple[Any, Shape, DType]:
        ours = context.cupy_stream
        try:
            kind, device = obj.__dlpack_device__()
            if kind not in (_CUDA, _MANAGED):
                raise InvalidArgument(f"{what}: it is not in CUDA memory")
            if kind == _CUDA:
                check_device(device)
            # A producer makes our stream wait for its own. But cupy takes its own to be the
            # current one, which by now is ours.
            ours.wait_event(callers_stream.record())
            # Given the object, cupy would visit its device, which is 0 for all managed memory.
            array = context.cupy.from_dlpack(_capsule(obj, ours.ptr))
        except context.errors:
            raise
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgument(f"{what}: {error}") from None
        shape, dtype = tuple(array.shape), as_dtype(array.dtype)
        if not array.size:
            return None, shape, dtype
        check_device(array.device.id)
        if not copy and array.flags.c_contiguous and not array.data.ptr % _WIDEST_ACCESS:
            context.note_lent(loan := _Loan(array))
            memory = cuda.UnownedMemory(array.data.ptr, array.nbytes, loan, context.device)
            return cuda.MemoryPointer(memory, 0), shape, dtype
        # As integers, a copy keeps every bit and needs no support for halves.
        own = array.view(f"u{dtype.itemsize}").copy()
        # The producer may change or reuse its memory as soon as this returns.
        if isinstance(obj, context.cupy.ndarray):
            callers_stream.wait_event(ours.record())
        else:  # DLPack does not say which stream it would do that on.
            context.wait()
        return own.data, shape, dtype

    return context.call(TransferFailed, what, take, context.callers_stream())


def _capsule(obj: Any, stream: int) -> Any:
    try:
        return obj.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # It is from before DLPack 1.0.
        return obj.__dlpack__(stream=stream)


class Exported:
    """Memory on a CUDA device, as an array that other libraries can take with no copy.

    Each capsule keeps the memory from the pool until its consumer deletes it.
    """

    def __init__(self, context: Context, memory: Any, shape: Shape, dtype: DType) -> None:
        self._context, self._memory, self._shape, self._dtype = context, memory, shape, dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._context.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule. Later work on `stream` waits for the work that has been submitted.

        Raises:
            BufferError: The array cannot be put on `dl_device`.
            TypeError, ValueError: `stream` is no stream.
        """
        context, here = self._context, self.__dlpack_device__()
        if stream is not None and (isinstance(stream, bool) or not isinstance(stream, int)):
            raise TypeError(f"stream must be an int or None, not {stream!r}")
        if stream is not None and (stream == 0 or stream < -1):
            raise ValueError(f"{stream} names no CUDA stream: the legacy default stream is 1")
        stays = dl_device is None or tuple(dl_device) == here

        def capsule() -> Any:
            cupy, memory = context.cupy, self._memory
            nbytes = math.prod(self._shape) * self._dtype.itemsize
            if memory is None:  # Consumers ask CUDA what kind of memory an address is in.
                memory = cupy.cuda.alloc(1)
            elif copy and stays:
                memory = cupy.ndarray((nbytes,), np.uint8, memory).copy().data
            array = cupy.ndarray(self._shape, self._dtype, memory)
            # cupy orders `stream` after the current one, and copies only to the host.
            options = {} if stays else {"dl_device": tuple(dl_device or ()), "copy": copy}
            return array.__dlpack__(stream=stream, max_version=max_version, **options)

        return context.call(TransferFailed, "exporting through DLPack", capsule)
