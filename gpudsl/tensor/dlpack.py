"""DLPack: exports computed tensors, and moves bfloat16 host arrays, which NumPy refuses."""

import ctypes
from typing import Any

import numpy as np

from gpudsl.base.capsules import name_of, pointer_in
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import U16, bf16
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.node import Exportable, Node

HOST = 1, 0  # As a DLPack device.
_UINT, _BFLOAT = 1, 4  # DLPack's type codes.
_FLAGS_START = 24  # In a versioned tensor, after the version, the manager and the deleter.
_VERSIONED_HEADER_START = _FLAGS_START + 8
_IS_COPIED = 2  # Among the flags.


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Exported:
    """Offers NumPy a capsule that has been made already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def _header_of(capsule: object) -> _Header:
    name = name_of(capsule)
    start = {b"dltensor": 0, b"dltensor_versioned": _VERSIONED_HEADER_START}[name]
    return _Header.from_address(pointer_in(capsule, name) + start)


def bfloat16_view(data: Any) -> Array | None:
    """The elements of `data`, not copied, or None unless it exports bfloat16 on the host."""
    try:
        capsule = data.__dlpack__()
        header = _header_of(capsule)
        if (header.code, header.bits) != (_BFLOAT, 16):
            return None
        header.code = _UINT  # Each export has a header of its own.
        return np.from_dlpack(_Exported(capsule)).view(bf16())
    except Exception:  # The caller has a better error, from its first attempt.
        return None


def computed(x: Node) -> Exportable:
    """The elements of a tensor that has been computed."""
    if not isinstance(x.op, Exportable):
        raise InvalidArgument(
            "DLPack needs a tensor that is computed: write `x = yield from gd.compute(x)`, run "
            "`f.program(...)` of a jit function, or get a NumPy array with gd.download"
        )
    return x.op


def export(
    x: Node,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """The capsule for `Tensor.__dlpack__`. The errors are those that the protocol names."""
    source = computed(x)
    device = source.dlpack_device()
    wanted = device if dl_device is None else tuple(map(int, dl_device))
    if wanted not in (device, HOST):
        raise BufferError(f"the tensor is on DLPack device {device}, and not on {wanted}")
    if wanted != HOST:
        if source.dtype != x.dtype:
            raise BufferError(f"this {x.dtype} tensor is packed as {source.dtype}: compute x * 1")
        shared: Any = source.shared()
        return shared.__dlpack__(stream=stream, max_version=max_version, copy=copy)
    if stream is not None and device == HOST:
        raise ValueError(f"memory on the host is on no stream, so give None and not {stream!r}")
    # Only DLPack 1 can say that memory is read-only.
    can_share = device == HOST and source.dtype == x.dtype and tuple(max_version or ()) >= (1,)
    array = source.shared() if can_share and not copy else None
    is_copied = array is None
    if array is None:
        if copy is not None and not copy:
            raise BufferError(
                "only a copy can be exported: the tensor is packed, or its device shares no memory "
                "with the host, or the consumer lacks DLPack 1.0"
            )
        array = source.to_host().astype(x.dtype, copy=False)
    is_bfloat = array.dtype.name == "bfloat16"
    capsule = (array.view(U16) if is_bfloat else array).__dlpack__(max_version=max_version)
    if is_bfloat:
        _header_of(capsule).code = _BFLOAT
    if is_copied and (name := name_of(capsule)) == b"dltensor_versioned":
        ctypes.c_uint64.from_address(pointer_in(capsule, name) + _FLAGS_START).value |= _IS_COPIED
    return capsule
