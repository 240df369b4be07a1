"""Orders the accesses that different streams make to a block, by events.

    producer: upload a; record 1; upload b; record 2
    consumer: wait 1; kernels(a); wait 2; kernels(b)

A read waits for the last write, and a write also for the reads since. So tensors may pass between
threads as plain values. A block that one stream alone has used needs no event.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from gpudsl.base.casting import Array
from gpudsl.interpreters.cuda.blocks import Block, Blocks
from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.status import new_event
from gpudsl.interpreters.cuda.streams import Stream

LEGACY_STREAM = 1


class Step(Protocol):
    """Work for one stream."""

    def launch(self, words: Sequence[int]) -> None:
        """Queues it, given the addresses and numbers of a run."""


class Hazards:
    """Queues all the work that uses the blocks of one context, which must be current."""

    def __init__(self, context: Context, blocks: Blocks) -> None:
        self._context, self._blocks = context, blocks
        self._fence: Any = None

    def submit(
        self,
        stream: Stream,
        blocks: Sequence[Block],
        accesses: Sequence[tuple[int, bool]],
        steps: Iterable[Step] = (),
        words: Sequence[int] = (),
    ) -> None:
        """Queues `steps` after the work that they conflict with. The context must be locked.

        `accesses` has the index of each block that they use, and whether they write it. The blocks
        are marked first, so that they cover whatever an interrupt leaves queued.
        """
        stream.ticks = tick = stream.ticks + 1
        has_loan = False
        for index, is_write in accesses:
            if (block := blocks[index]).stream is stream:
                block.used = tick
                if is_write:
                    block.written = tick
            elif (x := block.sharing) and stream in x.uses and not (is_write or x.is_lent):
                x.uses[stream] = tick  # It already follows the last write.
            else:
                has_loan |= self._order(stream, tick, block, is_write)
        try:
            for step in steps:
                step.launch(words)
        finally:
            if has_loan:
                self._precede_lenders(stream)
        if stream.ticks != tick:  # A signal handler has used the stream, and may have waited.
            self.submit(stream, blocks, accesses)
        elif self._context.streams.leases:
            stream.record()

    def note(self, stream: Stream, block: Block, *, is_write: bool) -> None:
        """Orders `stream` for an access to `block`, and counts what it has queued as that."""
        with self._context._lock:
            self.submit(stream, [block], [(0, is_write)])

    def _order(self, stream: Stream, tick: int, block: Block, is_write: bool) -> bool:
        """Makes `stream` wait as its access must, and says whether the block is lent."""
        sharing = self._blocks.share(block)
        stream.follow(sharing.writer, sharing.written)
        if is_write:
            for reader, read in sharing.uses.items():
                stream.follow(reader, read)
            self._await_downloads(stream, block)
            sharing.writer, sharing.written, sharing.uses = stream, tick, {stream: tick}
        sharing.uses[stream] = tick
        return sharing.is_lent

    def download(self, stream: Stream, block: Block, into: Array) -> None:
        """Copies `block` to a contiguous array, and waits for `stream`, with no lock held."""
        context = self._context
        with (copying := threading.Lock()):
            try:
                with context._lock:
                    if block.stream is not stream:
                        sharing = self._blocks.share(block)
                        stream.follow(sharing.writer, sharing.written)
                    context.downloads[copying], tick = (stream, block), stream.ticks
                context.download(stream, block.ptr, into)
                stream.done = max(stream.done, tick)
            finally:
                context.downloads.pop(copying, None)

    def _await_downloads(self, stream: Stream, block: Block) -> None:
        """Makes the host wait for other streams' downloads of a block that is to be overwritten.

        A copy to pageable memory returns only once it has run, so no event can follow it sooner.
        This takes a read of an old version that begins in the middle of an update in place.
        """
        for copying, (reader, source) in self._context.downloads.copy().items():
            if source is block and reader is not stream:
                with copying:
                    pass

    def _precede_lenders(self, stream: Stream) -> None:
        """Makes later work on every blocking stream wait for `stream`, as a lender's must.

        Anything on the legacy stream follows the blocking streams, and is followed by them.
        """
        context, api = self._context, self._context.api
        if stream is context.streams.default:
            self._fence = self._fence or new_event(api)
            context.check(api.cuEventRecord(self._fence, api.CUstream(LEGACY_STREAM)))
        else:
            _, event = stream.event_after(stream.ticks)
            context.check(api.cuStreamWaitEvent(api.CUstream(LEGACY_STREAM), event, 0))
