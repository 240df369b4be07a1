"""Resident tensors: the buffers that one open device holds, and copies to and from it."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType, as_dtype, real_dtype
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, Other, TransferFailed
from gpudsl.base.idle_memory import with_room
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Exportable, HostData, Source
from gpudsl.passes.undo import LEAST_BYTES
from gpudsl.runtime.deferred import DEFERRED, Mark, settle_run
from gpudsl.runtime.failures import devices_of, guarded
from gpudsl.runtime.in_place import Launcher
from gpudsl.runtime.interpreter import Device, Interpreter
from gpudsl.runtime.legalising import Lacks
from gpudsl.runtime.memory import Allocation, MemoryTracker
from gpudsl.runtime.observing import report
from gpudsl.runtime.runner import Runner
from gpudsl.runtime.versions import Backing, Held, Pins, Snapshot, Version
from gpudsl.tracing.placeholders import escaped


class Resident(Exportable):
    """Elements that live on a device. They keep its connection alive.

    They mean nothing unless the checks in `unchecked`, if there are any, turn out to have passed.
    """

    __slots__ = ("home", "unchecked")

    def __init__(self, shape: Shape, dtype: DType, home: Store, unchecked: Mark | None) -> None:
        self.shape, self.dtype, self.home = shape, dtype, home
        self.unchecked = unchecked

    def settle(self) -> None:
        """Waits for the checks that these elements depend on, and raises if one has failed."""
        if (mark := self.unchecked) is not None:
            mark.checks.settle(mark.last)
            self.unchecked = None

    def dlpack_device(self) -> tuple[int, int]:
        self.home.check_open()
        return guarded(TransferFailed, "exporting", self.home._device._dlpack_device)

    def shared(self) -> Any | None:
        self.settle()
        export = partial(guarded, TransferFailed, "exporting", self.home._device._export)
        return self.home._export(self, lambda buffer: export(buffer, self.shape, self.dtype))

    def to_host(self) -> Array:
        return self.home.read(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as host data, since a device cannot leave its process."""
        return HostData, (self.home.read(self),)


class Store:
    """An open device. A buffer is freed when its source is dropped or the store closes."""

    closed = True  # Until __init__ has got as far as a device to close.

    def __init__(self, interpreter: Interpreter, device: int | None = None) -> None:
        self.name = name = interpreter.name
        ids = [info.id for info in devices_of(interpreter)]
        if device is not None and device not in ids:
            raise DeviceUnavailable(f"{name} has no device {device!r}; its devices are {ids}")
        chosen = ids[0] if device is None else device
        self.memory = MemoryTracker(interpreter.memory_limit)
        self._lacks = Lacks.of(interpreter)
        # A `WeakKeyDictionary` runs Python as a finaliser, which drops a signal handler's error.
        self._allocations: dict[weakref.ref[Source], Held] = {}
        self._borrowers: weakref.WeakSet[Store] = weakref.WeakSet()
        with report("open", name):
            self._device = guarded(DeviceUnavailable, f"opening {name}", interpreter.open, chosen)
        self._open = [self._device]
        self._runner = Runner(interpreter, self._device, self.memory)
        # A tensor of so many bytes could be updated in place, and so is kept as a `Version`.
        self._least_versioned = LEAST_BYTES if self._device._updates_in_place else math.inf
        self.closed = False

    def close(self) -> None:
        """Frees every buffer and lets go of the device. Closing again does nothing."""
        self.closed = True
        for borrower in list(self._borrowers):  # Their copies can no longer be used.
            for source in filter(None, [ref() for ref in list(self._allocations)]):
                if isinstance(source, Resident) and source.home is self:
                    borrower._allocations.pop(weakref.ref(source), None)
        self._allocations.clear()
        self._runner.compiled.clear()
        with contextlib.suppress(IndexError):  # Of two threads, only one gets the device.
            guarded(Other, f"closing {self.name}", self._open.pop().close)

    def __del__(self) -> None:
        try:
            if not self.closed:
                self.close()
        except Exception:  # At exit, even `contextlib` may be gone.
            pass

    def check_open(self) -> None:
        """Refuses use after `close`."""
        if self.closed:
            raise InvalidArgument(f"the {self.name} session is closed, and its tensors are freed")

    def adopt(self, source: Source) -> Resident:
        """The elements of `source`, resident here."""
        if isinstance(source, Resident) and source.home is self:
            self.check_open()
            return source
        held = self._allocation(source)
        unchecked = source.unchecked if isinstance(source, Resident) else None
        return self._resident(source.shape, source.dtype, held, unchecked)

    def upload(self, data: Array | Resident, snapshot: Snapshot | None = None) -> Resident:
        """Puts `data`, which must not change, on this device for as long as the result lives.

        With no `snapshot`, an array is lent.
        """
        held = self._import(data) if isinstance(data, Resident) else self._store(data, snapshot)
        return self._resident(data.shape, data.dtype, held)

    def borrow(self, array: object, *, copy: bool) -> Resident:
        """The elements of another library's array, which is on this device."""
        what = f"taking a {type(array).__name__} through DLPack"
        buffer, shape, dtype = guarded(
            TransferFailed, what, lambda: self._device.borrow(array, copy=copy)
        )
        shape, dtype = tuple(shape), as_dtype(dtype)
        return self._resident(shape, dtype, self._track(buffer, shape, dtype))

    def read(self, source: Resident) -> Array:
        """A host copy of elements that are resident here."""
        settle_run()
        held = self._allocation(source)
        download = partial(self._receive, self._device.download, source.dtype)
        if isinstance(held, Version):
            return held.read(download, source.shape)
        return download(held, source.shape)

    def _resident(
        self, shape: Shape, dtype: DType, allocation: Held, unchecked: Mark | None = None
    ) -> Resident:
        resident = Resident(shape, dtype, self, unchecked)
        self._allocations[weakref.ref(resident, self._allocations.pop)] = allocation
        if self.closed:  # Another thread closed it while the buffer was being made.
            self._allocations.clear()
            self.check_open()
        return resident

    def _send(self, array: Array) -> Allocation:
        self.check_open()
        with report("upload", self.name, array.nbytes):
            self._lacks.check_data(array.dtype)
            if self._lacks.splits(array.dtype):
                array = array.reshape(-1).view(real_dtype(array.dtype))
            (allocation,) = self.memory.reserve([array.nbytes])
            what = f"upload to {self.name}"
            allocation.buffer = guarded(TransferFailed, what, self._device.upload, array)
        return allocation

    def _store(self, array: Array, snapshot: Snapshot | None = None) -> Held:
        if snapshot:
            snapshot.count_upload()
        sent = self._send(array), array.shape, array.dtype
        if self._device._copies_uploads:
            return self._versioned(*sent)
        return self._versioned(*sent, snapshot, is_shared=snapshot is None)

    def _track(self, buffer: Any, shape: Shape, dtype: DType) -> Held:
        (allocation,) = self.memory.reserve([math.prod(shape) * dtype.itemsize])
        allocation.buffer = buffer
        return self._versioned(allocation, shape, dtype, is_shared=True)

    def _versioned(
        self,
        allocation: Allocation,
        shape: Shape,
        dtype: DType,
        snapshot: Snapshot | None = None,
        *,
        is_shared: bool = False,
    ) -> Held:
        if math.prod(shape) * dtype.itemsize < self._least_versioned:
            return allocation
        return Version(Backing(allocation, snapshot, is_shared=is_shared))

    def _import(self, source: Source) -> Held:
        """A buffer for data from elsewhere: shared if this device can use it, or else copied."""
        self.check_open()
        self._lacks.check_data(source.dtype)
        can_share = type(self._device).share is not Device.share
        if isinstance(source, Resident) and can_share and not self._lacks.splits(source.dtype):
            home, what = source.home, f"sharing a buffer with {self.name}"
            share = partial(guarded, TransferFailed, what, self._device.share, home._device)
            if (ours := home._export(source, share)) is not None:
                return self._track(ours, source.shape, source.dtype)
        return self._store(on_host(source, copy=False))

    def _export(self, source: Resident, share: Callable[[Any], Any]) -> Any:
        """What `share` makes of a buffer. Unless that is None, the buffer is never overwritten."""
        if self._lacks.splits(source.dtype):
            return None
        if not isinstance(held := self._allocation(source), Version):
            return share(held.buffer)
        with Pins() as pins:
            backing = Launcher(self._runner.run, pins).current(held)
            if (shared := share(backing.allocation.buffer)) is not None:
                backing.is_shared = True
            return shared

    def _receive(
        self, method: Callable[[Any], Array], dtype: DType, held: Allocation, shape: Shape
    ) -> Array:
        with report("download", self.name) as event:
            what = f"download from {self.name}"
            array = np.asarray(guarded(TransferFailed, what, method, held.buffer))
            if self._lacks.splits(dtype):
                array = np.ascontiguousarray(array).reshape(-1).view(dtype)
            if array.size != math.prod(shape):
                raise TransferFailed(f"{self.name} gave {array.size} elements for shape {shape}")
            if event:
                event.nbytes = array.nbytes
        return array if array.shape == shape else array.reshape(shape)

    def _allocation(self, source: Source) -> Held:
        """The buffer for `source` here. Elements from elsewhere are copied over once."""
        held = self._allocations.get(weakref.ref(source))
        if self.closed:
            self.check_open()
        if isinstance(source, Resident):
            if source.home.closed:
                source.home.check_open()
            if source.unchecked is not None and source.unchecked.checks is not DEFERRED.get():
                source.settle()
        if held is None:
            if isinstance(source, Resident):
                source.home._borrowers.add(self)
            held = self._import(source)
            self._allocations[weakref.ref(source, self._allocations.pop)] = held
        return held


def on_host(source: Source, *, copy: bool) -> Array:
    """The elements of `source` as an array. With `copy` it is one that nobody else holds."""
    if isinstance(source, Resident):
        return source.home.read(source)
    if isinstance(source, HostData):
        return with_room(source.array.copy) if copy else source.array
    raise escaped(source)
