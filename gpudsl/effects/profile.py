"""`profile`: runs a program, and says where its time and its bytes went."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import Generic, Literal, NamedTuple, TypeVar

from gpudsl.base.files import write_whole
from gpudsl.base.text import amount, brief, printable, table
from gpudsl.effects.program import GPU
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.effects.runloop import run
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Path
from gpudsl.reports.drawing import draw
from gpudsl.reports.plan import lines_of
from gpudsl.runtime.observing import Event, observing
from gpudsl.runtime.session import Target

A = TypeVar("A")
_Drawn = tuple[Frozen, list[tuple[str, tuple[Path, ...]]]]


class Span(NamedTuple):
    """One thing that took time.

    Attributes:
        kind: `open`, `upload`, `compile`, `kernel` or `download`. An interpreter that cannot time
            its kernels has one for each whole graph.
        name: For a kernel, its summary. A compile that a cache spared is `cached`.
        where: The user's lines, each as `file:line`.
        start: Seconds from the start of the run.
        seconds: For a kernel in a loop, that of all its `count` launches.
        nbytes: What a transfer moved, or about what a kernel read and wrote.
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
    """It prints as a table, in which repeats of one span share a row.

    Attributes:
        result: What `run` would have given.
        seconds: The whole run, with the time spent in Python.
        spans: In order.
    """

    result: GPUResult[A]
    seconds: float
    spans: tuple[Span, ...]
    _slowest: _Drawn | None = None

    def by_line(self) -> dict[str, float]:
        """Seconds for each `file:line`, most first. A kernel's lines share its time evenly."""
        totals: dict[str, float] = {}
        for span in self.spans:
            for line in span.where:
                totals[line] = totals.get(line, 0) + span.seconds / len(span.where)
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """JSON for Perfetto or `chrome://tracing`, which is also written to `path` if given.

        The launches of a kernel in a loop are one bar, so each such kernel has a row of its own.
        """
        events = [
            {
                "name": f"{span.kind} {span.name}".strip(),
                "cat": span.kind,
                "ph": "X",
                "ts": span.start * 1e6,
                "dur": span.seconds * 1e6,
                "pid": 1,
                "tid": 1 + at if span.count > 1 else 0,
                "args": {
                    "on": span.backend,
                    "where": span.where,
                    "bytes": span.nbytes,
                    "count": span.count,
                },
            }
            for at, span in enumerate(self.spans)
        ]
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
        if path is not None:
            write_whole(path, text.encode())
        return text

    def svg(self) -> str:
        """The graph that took longest, with each kernel's time. Empty if none was timed."""
        if self._slowest is None:
            return '<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>\n'
        return draw(self._slowest[0].graph, self._slowest[0].lines, self._slowest[1])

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
                amount(x.nbytes) if x.nbytes else "",
                x.backend,
                brief(x.where),
                f"{x.kind} {x.name}",
            ]
            for x in merged.values()
        ]
        python = self.seconds - sum(each.seconds for each in self.spans)
        head = f"{1e3 * self.seconds:.3f} ms, of which {1e3 * python:.3f} in Python"
        head += (
            f"; it failed: {self.result.failure()}" if isinstance(self.result, GPUFailed) else ""
        )
        heads = ["ms", "share", "count", "bytes", "on", "lines", "what"]
        return f"{printable(head)}\n{table(heads, rows, range(4))}"


def profile(program: GPU[A], on: Target | None = None) -> Profile[A]:
    """Runs `program`, and times each compile, transfer and kernel.

    The host waits for every kernel, so a loop of short ones takes longer than it does under `run`.
    """
    began, spans = time.perf_counter(), list[Span]()
    launches: list[tuple[float, _Drawn]] = []

    def note(event: Event) -> None:
        nonlocal began
        noted = time.perf_counter()
        spans.extend(x._replace(start=x.start - began) for x in _spans(event))
        if event.work and event.kernels:
            titles = [(f"{x.emitter}: {1e3 * x.seconds:.3f} ms", x.steps) for x in event.kernels]
            launches.append((event.seconds, (event.work._replace(inputs=[]), titles)))
            launches[:] = [max(launches, key=lambda each: each[0])]
        began += time.perf_counter() - noted  # The profile's own work is not the program's.

    with observing(note, kernel_times=True):
        result = run(program, on)
    seconds = time.perf_counter() - began
    return Profile(result, seconds, tuple(spans), launches[0][1] if launches else None)


def _spans(event: Event) -> Iterator[Span]:
    where: tuple[str, ...] = (event.where,) if event.where else ()
    if event.kernels is None or event.work is None:
        name = "cached" if event.hit else "the whole graph" if event.kind == "launch" else ""
        rest = event.backend, where, event.start, event.seconds, event.nbytes
        yield Span("kernel" if event.kind == "launch" else event.kind, name, *rest)
        return
    for each in event.kernels:
        lines = lines_of(each.steps, event.work.graph, event.work.lines) or where
        rest = event.backend, lines, each.start, each.seconds, each.nbytes
        yield Span("kernel", each.summary, *rest, each.launches)
