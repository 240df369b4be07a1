"""Uploads through a ring of pinned memory, whose size does not depend on what is uploaded."""

import ctypes

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters.cuda.context import Context

# A chunk takes the bus some 100 us, which hides the cost of the calls. The host fills one while the
# device drains the others.
CHUNK_BYTES, CHUNKS = 4 << 20, 4
_ALIGNMENT = 256


class Staging:
    """The host waits only to reuse a chunk whose copies have not run. The caller locks it."""

    def __init__(self, context: Context) -> None:
        self._context, size = context, CHUNKS * CHUNK_BYTES
        self._drained = [context.new_event() for _ in range(CHUNKS)]
        self._address = int(context.check(context.api.cuMemHostAlloc(size, 0)))
        self._ring = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._address))
        self._chunk = self._used = 0

    def upload(self, data: Array, target: int) -> None:
        """Queues a copy of flat bytes to a device address. `data` may change once this returns."""
        api, check, stream = self._context.api, self._context.check, self._context.stream
        done = 0
        while done < data.size:
            if self._used >= CHUNK_BYTES:
                following = (self._chunk + 1) % CHUNKS
                check(api.cuEventRecord(self._drained[self._chunk], stream))
                check(api.cuEventSynchronize(self._drained[following]))
                self._chunk, self._used = following, 0
            start = self._chunk * CHUNK_BYTES + self._used
            size = min(data.size - done, CHUNK_BYTES - self._used)
            self._used += size + -size % _ALIGNMENT
            self._ring[start : start + size] = data[done : done + size]
            check(api.cuMemcpyHtoDAsync(target + done, self._address + start, size, stream))
            done += size
