"""Uploads through a ring of pinned memory, whose size does not depend on what is uploaded."""

import ctypes
import threading
from typing import Any

import numpy as np

from gpudsl.base.cancellation import checkpoint
from gpudsl.base.casting import Array
from gpudsl.interpreters.cuda.status import check, new_event

# A chunk takes the bus some 100 us, which hides the cost of the calls. The host fills one while the
# device drains the others.
CHUNK_BYTES, CHUNKS = 4 << 20, 4
_ALIGNMENT = 256


class Staging:
    """The ring of one stream, which is allocated by its first upload.

    The host waits only to reuse a chunk whose copies have not run. It has a lock of its own, so
    that it holds up only other uploads to the same stream.
    """

    def __init__(self, api: Any, stream: Any) -> None:
        self._api, self._stream = api, stream
        self._drained: list[Any] = []
        self._ring: Array | None = None
        self._chunk = self._used = 0
        self.unlock()

    def unlock(self) -> None:
        """Replaces the lock, which a thread of the parent process may have held at a fork."""
        self._lock = threading.RLock()

    def upload(self, data: Array, target: int) -> None:
        """Queues a copy of flat bytes to a device address. `data` may change once this returns."""
        api, done = self._api, 0
        with self._lock:
            ring = self._allocate() if self._ring is None else self._ring
            while done < data.size:
                if self._used >= CHUNK_BYTES:
                    self._next_chunk()
                start = self._chunk * CHUNK_BYTES + self._used
                size = min(data.size - done, CHUNK_BYTES - self._used)
                self._used += size + -size % _ALIGNMENT
                ring[start : start + size] = data[done : done + size]
                source = self._address + start
                check(api, api.cuMemcpyHtoDAsync(target + done, source, size, self._stream))
                done += size

    def _allocate(self) -> Array:
        api, size = self._api, CHUNKS * CHUNK_BYTES
        self._drained = self._drained or [new_event(api) for _ in range(CHUNKS)]
        self._address = int(check(api, api.cuMemHostAlloc(size, 0)))
        self._ring = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._address))
        return self._ring

    def _next_chunk(self) -> None:
        checkpoint()
        api, following = self._api, (self._chunk + 1) % CHUNKS
        check(api, api.cuEventRecord(self._drained[self._chunk], self._stream))
        check(api, api.cuEventSynchronize(self._drained[following]))
        self._chunk, self._used = following, 0
