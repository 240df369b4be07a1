"""What `profile` gives: the timed spans of a run, as a table, a Chrome trace or a picture."""

import json
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import repeat
from numbers import Integral
from typing import Generic, Literal, NamedTuple, TypeVar

from returns.result import Failure, Success

from gpudsl.base.errors import GPUError, require
from gpudsl.base.files import write_atomically
from gpudsl.base.text import format_bytes, format_lines, printable, table
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Path
from gpudsl.reports.drawing import draw
from gpudsl.reports.folding import folded_scopes, likeness

A = TypeVar("A")

_MOST_ROWS = 40  # That are printed for single spans: about a screen. The quickest others share one.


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
    """What `profile` gives. It prints as a table by scope, in which repeats of a span share a row.

    Attributes:
        result: What `run` would have given.
        seconds: The whole run, with the time spent in Python.
        spans: In order.
        lanes: For each span, the branch or the `prefetch` that it ran in. Empty for the run itself.
        scopes: For each span, the path of its `scope`. Empty for none. That of a kernel is the one
            in which most of its work was built.
    """

    result: Success[A] | Failure[GPUError]
    seconds: float
    spans: tuple[Span, ...]
    _slowest: TimedGraph | None = None
    lanes: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()

    def by_line(self) -> dict[str, float]:
        """Seconds for each `file:line`, most first. A kernel's lines share its time evenly."""
        totals: dict[str, float] = {}
        for span in self.spans:
            for line in span.where:
                totals[line] = totals.get(line, 0) + span.seconds / len(span.where)
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def by_scope(self, depth: int | None = None) -> dict[str, float]:
        """Seconds for the path of each scope, most first. What is in no scope is under `""`.

        Each span counts once, in its innermost scope. With a `depth`, paths are cut to so many
        names, so that `layer` takes in `layer/attention`.

        Raises:
            InvalidArgument: Unless `depth` is None, or an integer from 1 up.
        """
        is_valid = depth is None or (isinstance(depth, Integral) and depth >= 1)
        require(is_valid, f"depth must be an integer from 1 up, not {depth!r}")
        totals: dict[str, float] = {}
        for span, scope in self._with(self.scopes):
            path = "/".join(scope.split("/")[:depth])
            totals[path] = totals.get(path, 0) + span.seconds
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """JSON for Perfetto or `chrome://tracing`, which is also written to `path` if given.

        Each lane is a row. The launches of a kernel in a loop are one bar, so each such kernel has
        a row of its own. A bar's name starts with its scope.
        """
        lanes = sorted({"", *self.lanes}, key=lambda x: (len(x), x))
        rows = {lane: row for row, lane in enumerate(lanes)}
        events: list[dict[str, object]] = [
            {
                "name": f"{scope}{': ' * bool(scope)}{span.kind} {span.name}".rstrip(),
                "cat": span.kind,
                "ph": "X",
                "ts": span.start * 1e6,
                "dur": span.seconds * 1e6,
                "pid": 1,
                "tid": len(rows) + index if span.count > 1 else rows[lane],
                "args": {
                    "on": span.backend,
                    "where": span.where,
                    "scope": scope,
                    "bytes": span.nbytes,
                    "count": span.count,
                },
            }
            for index, ((span, lane), scope) in enumerate(
                zip(self._with(self.lanes), self.scopes or repeat(""), strict=False)
            )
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

    def _with(self, names: Sequence[str]) -> Iterator[tuple[Span, str]]:
        return zip(self.spans, names or repeat(""), strict=False)

    def _busy_seconds(self) -> float:
        """The time in which some lane is in a span. Within a lane, spans count end to end."""
        ends, intervals = dict[str, float](), []
        for span, lane in self._with(self.lanes):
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
        python = self.seconds - self._busy_seconds()
        head = f"{1e3 * self.seconds:.3f} ms, of which {1e3 * python:.3f} in Python"
        head += f"; it failed: {self.result.failure()}" if isinstance(self.result, Failure) else ""
        headings = ["ms", "share", "count", "bytes", "on", "lines", "what"]
        return f"{printable(head)}\n{table(headings, list(self._rows()), range(4))}"

    def _rows(self) -> Iterator[list[str]]:
        """Each scope, most costly first, and under it its distinct spans in order."""
        groups = self._groups()
        every = [x for spans in groups.values() for x in spans]
        slowest = set(map(id, sorted(every, key=lambda x: -x.seconds)[:_MOST_ROWS]))
        indent, others = "  " * any(groups), []
        for scope, spans in sorted(groups.items(), key=lambda x: -_total(x[1]).seconds):
            shown, rest = ([x for x in spans if (id(x) in slowest) == y] for y in (True, False))
            if not shown:
                others += rest
                continue
            if indent:
                yield [*self._numbers(_total(spans))[:2], *[""] * 4, f"{scope or '(no scope)'}:"]
            for x in shown:
                what = f"{indent}{x.kind} {x.name}"
                yield [*self._numbers(x), x.backend, format_lines(x.where), what]
            if rest:
                yield [*self._numbers(_total(rest)), "", "", f"{indent}and {len(rest):,} more"]
        if others:
            what = f"and {len(others):,} more, in other scopes"
            yield [*self._numbers(_total(others)), "", "", what]

    def _groups(self) -> dict[str, list[Span]]:
        """For each name of repeated scopes, the total of each set of equal spans."""
        likenesses = [(x.kind, x.backend, likeness(x.name, x.where)) for x in self.spans]
        pairs = list(zip(self._with(self.scopes), likenesses, strict=True))
        names = folded_scopes((scope, key) for (_, scope), key in pairs)
        groups: dict[str, dict[Hashable, list[Span]]] = {}
        for (span, scope), key in pairs:
            groups.setdefault(names[scope], {}).setdefault(key, []).append(span)
        return {name: list(map(_total, rows.values())) for name, rows in groups.items()}

    def _numbers(self, x: Span) -> list[str]:
        size = format_bytes(x.nbytes) if x.nbytes else ""
        return [f"{1e3 * x.seconds:.3f}", f"{x.seconds / self.seconds:.0%}", f"{x.count:,}", size]


def _total(spans: Sequence[Span]) -> Span:
    """The first of `spans`, with the time, bytes and count of them all."""
    return spans[0]._replace(
        seconds=sum(x.seconds for x in spans),
        nbytes=sum(x.nbytes for x in spans),
        count=sum(x.count for x in spans),
    )
