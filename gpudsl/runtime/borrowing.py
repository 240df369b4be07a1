"""Imports other libraries' CUDA arrays through DLPack, with no copy to the host."""

import contextlib

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.errors import DeviceUnavailable
from gpudsl.runtime.connection import shared_connection
from gpudsl.runtime.registry import lookup
from gpudsl.runtime.residents import Resident
from gpudsl.tensor.host import cuda_device, host_array


def read_array(data: object, *, copy: bool = False) -> Array | Resident:
    """Array-like data as a host array, or as a buffer on the CUDA device that has it."""
    device = cuda_device(data := reachable(data))
    return host_array(data, copy=copy) if device is None else borrow(data, device, copy=copy)


def read_in_place(data: object) -> Array | Resident:
    """Like `read_array`, but a host array keeps its strides. `Connection.fetch` takes those."""
    if (device := cuda_device(data := reachable(data))) is None:
        return host_array(data, copy=False, strided=True)
    return borrow(data, device, copy=False)


def reachable(data: object) -> object:
    """`data`, or what its `__array__` gives if it is on a CUDA device that `cuda` cannot open."""
    if (device := cuda_device(data)) is not None and hasattr(data, "__array__"):
        try:
            shared_connection(lookup("cuda"), device, retry=False)
        except DeviceUnavailable:
            with contextlib.suppress(Exception):  # It refuses to copy: `borrow` gives the reason.
                return np.asarray(data)
    return data


def borrow(data: object, device: int, *, copy: bool) -> Resident:
    """The elements of an array on the CUDA device with this id.

    They belong to no session. One that uses them counts them against its own `memory_limit`.
    """
    try:
        connection = shared_connection(lookup("cuda"), device)
    except DeviceUnavailable as error:
        raise DeviceUnavailable(
            f"this {type(data).__name__} is on CUDA device {device}, "
            f"and only cuda can read it there: {error.message}"
        ) from None
    return connection.borrow(data, copy=copy)
