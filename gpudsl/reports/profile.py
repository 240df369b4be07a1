"""What `profile` gives: the timed spans of a run, as a table, a Chrome trace or a picture."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import repeat
from typing import Generic, Literal, NamedTuple, TypeVar

from returns.result import Failure, Success

from gpudsl.base.errors import GPUError
from gpudsl.base.files import write_atomically
from gpudsl.base.text import format_bytes, format_lines, printable, table
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Path
from gpudsl.reports.drawing import draw

A = TypeVar("A")


# A graph, with a title and the steps of each of its kernels.
TimedGraph = tuple[Frozen, list[tuple[str, tuple[Path, ...]]]]


class KernelTime(NamedTuple):
    """What one kernel of a plan took in one run. A kernel that never ran has none.

    Attributes:
        summary: Its loop extents and operations, on one line.
        emitter: What generated it.
        steps: Where the operations that it computes are in the graph.
        start: When it first began, by `time.perf_counter`.
        seconds: Over all of its launches.
        launches: More than one in a loop.
        nbytes: What it moved through the device's memory as scheduled, over all of its launches.
    """

    summary: str
    emitter: str
    steps: tuple[Path, ...]
    start: float
    seconds: float
    launches: int
    nbytes: int


class Span(NamedTuple):
    """One timed event of a run.

    Attributes:
        kind: `open`, `upload`, `compile`, `kernel` or `download`. An interpreter that cannot time
            its kernels has one `kernel` span for each whole graph.
        name: For a kernel, its summary. For a compile that hit a cache, `cached`.
        where: The user's lines, each as `file:line`.
        start: Seconds from the start of the run.
        seconds: For a kernel in a loop, that of all its `count` launches.
        nbytes: What a transfer moved, or about what a kernel moved through the device's memory.
    """

    kind: Literal["open", "upload", "compile", "kernel", "download"]
    name: str
    backend: str
    where: tuple[str, ...]
    start: float
    seconds: float
    nbytes: int = 0
    count: int = 1  # type: ignore[assignment]


@dataclass(frozen=True, repr=False)
class Profile(Generic[A]):
    """What `profile` gives. It prints as a table, in which repeats of one span share a row.

    Attributes:
        result: What `run` would have given.
        seconds: The whole run, with the time spent in Python.
        spans: In order.
        lanes: For each span, the branch or the `prefetch` that it ran in. Empty for the run itself.
    """

    result: Success[A] | Failure[GPUError]
    seconds: float
    spans: tuple[Span, ...]
    _slowest: TimedGraph | None = None
    lanes: tuple[str, ...] = ()

    def by_line(self) -> dict[str, float]:
        """Seconds for each `file:line`, most first. A kernel's lines share its time evenly."""
        totals: dict[str, float] = {}
        for span in self.spans:
            for line in span.where:
                totals[line] = totals.get(line, 0) + span.seconds / len(span.where)
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """JSON for Perfetto or `chrome://tracing`, which is also written to `path` if given.

        Each lane is a row. The launches of a kernel in a loop are one bar, so each such kernel has
        a row of its own.
        """
        lanes = sorted({"", *self.lanes}, key=lambda x: (len(x), x))
        rows = {lane: row for row, lane in enumerate(lanes)}
        events: list[dict[str, object]] = [
            {
                "name": f"{span.kind} {span.name}".strip(),
                "cat": span.kind,
                "ph": "X",
                "ts": span.start * 1e6,
                "dur": span.seconds * 1e6,
                "pid": 1,
                "tid": len(rows) + index if span.count > 1 else rows[lane],
                "args": {
                    "on": span.backend,
                    "where": span.where,
                    "bytes": span.nbytes,
                    "count": span.count,
                },
            }
            for index, (span, lane) in enumerate(self._with_lanes())
        ]
        if len(rows) > 1:
            label = {"name": "thread_name", "ph": "M", "pid": 1}
            events += ({**label, "tid": k, "args": {"name": x or "run"}} for x, k in rows.items())
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
        if path is not None:
            write_atomically(path, text.encode())
        return text

    def svg(self) -> str:
        """The graph that took longest, with each kernel's time. Empty if none was timed."""
        if self._slowest is None:
            return '<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>\n'
        return draw(self._slowest[0].graph, self._slowest[0].lines, self._slowest[1])

    def _with_lanes(self) -> Iterator[tuple[Span, str]]:
        return zip(self.spans, self.lanes or repeat(""), strict=False)

    def _busy_seconds(self) -> float:
        """The time in which some lane is in a span. Within a lane, spans count end to end."""
        ends, intervals = dict[str, float](), []
        for span, lane in self._with_lanes():
            start = max(span.start, ends.get(lane, 0))
            ends[lane] = start + span.seconds
            intervals.append((start, start + span.seconds))
        total = reached = 0.0
        for start, end in sorted(intervals):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        return total

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>{self.svg()}"

    def __repr__(self) -> str:
        merged: dict[tuple[object, ...], Span] = {}
        for span in self.spans:
            old = merged.get(span[:4], span._replace(seconds=0.0, nbytes=0, count=0))
            merged[span[:4]] = old._replace(
                seconds=old.seconds + span.seconds,
                nbytes=old.nbytes + span.nbytes,
                count=old.count + span.count,
            )
        rows = [
            [
                f"{1e3 * x.seconds:.3f}",
                f"{x.seconds / self.seconds:.0%}",
                f"{x.count:,}",
                format_bytes(x.nbytes) if x.nbytes else "",
                x.backend,
                format_lines(x.where),
                f"{x.kind} {x.name}",
            ]
            for x in merged.values()
        ]
        python = self.seconds - self._busy_seconds()
        head = f"{1e3 * self.seconds:.3f} ms, of which {1e3 * python:.3f} in Python"
        head += f"; it failed: {self.result.failure()}" if isinstance(self.result, Failure) else ""
        headings = ["ms", "share", "count", "bytes", "on", "lines", "what"]
        return f"{printable(head)}\n{table(headings, rows, range(4))}"
