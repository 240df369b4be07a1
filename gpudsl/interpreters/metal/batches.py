"""Cuts a submission into batches, each of which is one command buffer.

macOS kills a command buffer that keeps the GPU from the display for too long. Short ones also let
the GPU start while the host encodes the rest.
"""

from collections.abc import Sequence

from gpudsl.interpreters.gpu.driver import Dispatch

# MLX's limits on base and Pro chips. Here a buffer counts again for each dispatch that binds it.
MOST_DISPATCHES, MOST_BYTES = 40, 40 << 20
# An elementwise kernel reaches `MOST_BYTES` before this. It bounds those that compute much from
# little memory, such as a reduction over all pairs.
MOST_THREADS = 1 << 22


def batches(dispatches: Sequence[Dispatch]) -> list[list[Dispatch]]:
    """The dispatches in order, within the limits. One that passes a limit alone has a batch."""
    found: list[list[Dispatch]] = []
    room = nbytes = threads = 0
    for dispatch in dispatches:
        own_bytes, own_threads = 0, dispatch.blocks * dispatch.threads
        for span in dispatch.buffers:
            own_bytes += span.nbytes
        room, nbytes, threads = room - 1, nbytes + own_bytes, threads + own_threads
        if room < 0 or nbytes > MOST_BYTES or threads > MOST_THREADS:
            found.append([])
            room, nbytes, threads = MOST_DISPATCHES - 1, own_bytes, own_threads
        found[-1].append(dispatch)
    return found
