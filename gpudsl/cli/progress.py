"""Shows the elapsed time and the effects so far on stderr, while a long command runs."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpudsl.runtime.observing import observing

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 10.0  # Between lines, where they cannot be overwritten.


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """Reports the progress of a block, once it has run for a few seconds."""
    done, counts, began = threading.Event(), Counter[str](), time.monotonic()
    is_terminal = sys.stderr.isatty()

    def tick() -> None:
        wait, shown = _QUIET_SECONDS, False
        while not done.wait(wait):
            so_far = "".join(f", {count:,} {kind}(s)" for kind, count in counts.copy().items())
            line = f"{doing}: {time.monotonic() - began:.0f} s{so_far}"
            sys.stderr.write(f"\r{line}\x1b[K" if is_terminal else f"{line}\n")
            sys.stderr.flush()
            wait, shown = 0.5 if is_terminal else _LOG_SECONDS, True
        sys.stderr.write("\r\x1b[K" * (shown and is_terminal))

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        with observing(lambda event: counts.update([event.kind] * (event.kind != "open"))):
            yield
    finally:
        done.set()
        thread.join()
