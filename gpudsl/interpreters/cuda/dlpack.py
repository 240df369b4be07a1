"""Takes other libraries' CUDA arrays, and gives them gpudsl's, by DLPack's stream protocol."""

import math
from typing import Any

import numpy as np

from gpudsl.base.dtypes import DType, as_dtype, is_complex
from gpudsl.base.errors import InvalidArgument, TransferFailed
from gpudsl.graph.graph import Shape
from gpudsl.interpreters.cuda.blocks import Block, Blocks
from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.hazards import Hazards
from gpudsl.interpreters.cuda.streams import Stream

_CUDA, _MANAGED = 2, 13  # DLDeviceType
_VERSION = (1, 0)
_WIDEST_ACCESS = 16


class Exchange:
    """Turns other libraries' arrays into the blocks of one context, and blocks into cupy arrays."""

    def __init__(self, context: Context, blocks: Blocks, hazards: Hazards) -> None:
        self.context, self._blocks, self._hazards = context, blocks, hazards

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Block | None, Shape, DType]:
        """The elements of a CUDA array from another library, as row-major memory.

        The memory is None for an empty array. It is the array's own, unless `copy` is set or the
        array is strided or not aligned.
        """
        context, what = self.context, f"taking a {type(obj).__name__} through DLPack"

        def take(stream: Stream, callers_stream: Any) -> tuple[Block | None, Shape, DType]:
            array = self._imported(stream, callers_stream, obj, what)
            shape, dtype = tuple(array.shape), as_dtype(array.dtype)
            if not array.size:
                return None, shape, dtype
            self._check_device(array.device.id, what)
            if not copy and array.flags.c_contiguous and not array.data.ptr % _WIDEST_ACCESS:
                block = self._filled(stream, self._pointer(array.data.ptr, array.nbytes, array))
                with context._lock:
                    self._blocks.share(block, is_lent=True)
                return block, shape, dtype
            # As integers, a copy keeps every bit and needs no support for halves.
            own = (array if is_complex(dtype) else array.view(f"u{dtype.itemsize}")).copy()
            # The producer may change or reuse its memory as soon as this returns.
            if isinstance(obj, context.cupy.ndarray):
                callers_stream.wait_event(stream.cupy_stream.record())
            else:  # DLPack does not say which stream it would do that on.
                context.wait(stream)
            return self._filled(stream, own.data), shape, dtype

        return context.call(TransferFailed, what, take, context.callers_stream())

    def _imported(self, stream: Stream, callers_stream: Any, obj: Any, what: str) -> Any:
        """`obj` as a cupy array, which later work on `stream` may read."""
        ours = stream.cupy_stream
        try:
            kind, device = obj.__dlpack_device__()
            if kind not in (_CUDA, _MANAGED):
                raise InvalidArgument(f"{what}: it is not in CUDA memory")
            if kind == _CUDA:
                self._check_device(device, what)
            # A producer makes our stream wait for its own. But cupy takes its own to be the
            # current one, which by now is ours.
            ours.wait_event(callers_stream.record())
            # Given the object, cupy would visit its device, which is 0 for all managed memory.
            return self.context.cupy.from_dlpack(_capsule(obj, ours.ptr))
        except self.context.errors:
            raise
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgument(f"{what}: {error}") from None

    def _check_device(self, device: int, what: str) -> None:
        if device != self.context.device:
            raise InvalidArgument(
                f"{what}: it is on CUDA device {device}, and this session on {self.context.device};"
                f' move it, or use open_session("cuda", {device})'
            )

    def _pointer(self, address: int, nbytes: int, owner: object) -> Any:
        """A pointer to memory that is not its own, which keeps `owner` alive."""
        cuda = self.context.cupy.cuda
        memory = cuda.UnownedMemory(address, nbytes, owner, self.context.device)
        return cuda.MemoryPointer(memory, 0)

    def _filled(self, stream: Stream, pointer: Any) -> Block:
        """A block whose elements are there once the work now on `stream` has run."""
        (block,) = self._blocks.adopt(stream, [pointer])
        self._hazards.note(stream, block, is_write=True)
        return block

    def exported(self, stream: Stream, block: Block, nbytes: int, *, copy: bool) -> Any:
        """A pointer to `block` or to a copy, which keeps it alive. `stream` follows its writer."""
        context = self.context
        self._hazards.note(stream, block, is_write=False)
        if copy:
            own = context.cupy.ndarray((nbytes,), np.uint8, block.pointer).copy()
            self._hazards.note(stream, block, is_write=False)
            block = self._filled(stream, own.data)
        with context._lock:
            if block.stream is not context.streams.default:  # That follows the legacy stream.
                self._blocks.share(block).is_exported = True
        return self._pointer(block.ptr, nbytes, block)


def _capsule(obj: Any, stream: int) -> Any:
    try:
        return obj.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # It is from before DLPack 1.0.
        return obj.__dlpack__(stream=stream)


class Exported:
    """Memory on a CUDA device, as an array that other libraries can take with no copy.

    Each capsule keeps the memory from the pool until its consumer deletes it.
    """

    def __init__(self, exchange: Exchange, block: Block | None, shape: Shape, dtype: DType) -> None:
        self._exchange, self._block, self._shape, self._dtype = exchange, block, shape, dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._exchange.context.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule. Later work on `stream` waits for the work that computes the elements.

        Raises:
            BufferError: The array cannot be put on `dl_device`.
            TypeError, ValueError: `stream` is no stream.
        """
        context, here = self._exchange.context, self.__dlpack_device__()
        if stream is not None and (isinstance(stream, bool) or not isinstance(stream, int)):
            raise TypeError(f"stream must be an int or None, not {stream!r}")
        if stream is not None and (stream == 0 or stream < -1):
            raise ValueError(f"{stream} names no CUDA stream: the legacy default stream is 1")
        stays = dl_device is None or tuple(dl_device) == here

        def capsule(ours: Stream) -> Any:
            cupy, block = context.cupy, self._block
            nbytes = math.prod(self._shape) * self._dtype.itemsize
            if block is None:  # Consumers ask CUDA what kind of memory an address is in.
                memory = cupy.cuda.alloc(1)
            else:
                memory = self._exchange.exported(ours, block, nbytes, copy=bool(copy) and stays)
            array = cupy.ndarray(self._shape, self._dtype, memory)
            # cupy orders `stream` after the current one, and copies only to the host.
            options = {} if stays else {"dl_device": tuple(dl_device or ()), "copy": copy}
            return array.__dlpack__(stream=stream, max_version=max_version, **options)

        return context.call(TransferFailed, "exporting through DLPack", capsule)
