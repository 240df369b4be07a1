"""One run of a stream's `recover`: it closes what has failed, and goes on with the replacement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpudsl.base.errors import GPUError
from gpudsl.effects.combinators import sequence
from gpudsl.effects.cursors import DONE, END, ENDED, Cursor, deferred
from gpudsl.effects.program import GPU, Ensure, Fail, Pure, Recover, Then


def recovering(
    replace: Callable[[GPUError], Cursor],
    kinds: tuple[type[GPUError], ...],
    caught_up: Sequence[GPU[None]],
    upstream: Cursor,
    where: str | None,
) -> Cursor:
    """Upstream is closed as soon as it fails or ends, so a cleanup's failure is recovered too.

    Before that, `caught_up` waits for the consumer of each `prefetch` downstream, since without
    those it would have finished with the earlier items.
    """
    unclosed, replacement = [upstream], list[Cursor]()
    close = deferred(lambda: unclosed.pop().close if unclosed else DONE, where)

    def closed(outcome: GPU[Any]) -> GPU[Any]:
        return Then(sequence(caught_up), lambda _: Ensure(outcome, close, where), True, where)

    def switch(error: GPUError) -> GPU[Any]:
        unclosed.append(cursor := replace(error))
        replacement.append(cursor)
        return cursor.pull

    def on_failure(error: GPUError) -> GPU[Any]:
        return Recover(closed(Fail(error)), switch, kinds, where)

    item = Then(upstream.pull, lambda x: closed(ENDED) if x is END else Pure(x), True, where)
    guarded = Recover(item, on_failure, kinds, where)

    def pull() -> GPU[Any]:
        if not replacement:
            return guarded
        while replacement[0].successor:  # So a stream that restarts itself stays shallow.
            unclosed[0] = replacement[0] = replacement[0].successor[0]
        return replacement[0].pull

    return Cursor(deferred(pull, where), close, replacement)
