"""`profile`: runs a program, and says where its time and its bytes went."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from gpudsl.effects.program import GPU
from gpudsl.effects.runloop import run
from gpudsl.reports.plan import lines_of
from gpudsl.reports.profile import Profile, Span, TimedGraph
from gpudsl.runtime.observing import Event, observing
from gpudsl.runtime.regions import REGION, tracked
from gpudsl.runtime.session import Target

__all__ = ["Profile", "Span", "profile"]

A = TypeVar("A")


def profile(program: GPU[A], on: Target | None = None) -> Profile[A]:
    """Runs `program`, and times each compile, transfer and kernel.

    The host waits for every kernel, so a loop of short ones takes longer than it does under `run`.
    """
    events: list[tuple[Event, str]] = []

    def record(event: Event) -> None:
        work, region = event.work and event.work._replace(inputs=[]), REGION.get()
        events.append((replace(event, work=work), " / ".join(region.lane if region else ())))

    began = time.perf_counter()
    with observing(record, kernel_times=True), tracked():
        result = run(program, on)
    seconds = time.perf_counter() - began
    spans, lanes = list[Span](), list[str]()
    for event, lane in sorted(events, key=lambda pair: pair[0].start):
        spans += (span._replace(start=span.start - began) for span in _spans(event))
        lanes += [lane] * (len(spans) - len(lanes))
    timed = (event for event, _ in events if event.kernels)
    slowest = max(timed, key=lambda event: event.seconds, default=None)
    graph = _timed_graph(slowest) if slowest else None
    return Profile(result, seconds, tuple(spans), graph, tuple(lanes))


def _timed_graph(event: Event) -> TimedGraph:
    assert event.work
    kernels = event.kernels or ()
    return event.work, [(f"{x.emitter}: {1e3 * x.seconds:.3f} ms", x.steps) for x in kernels]


def _spans(event: Event) -> Iterator[Span]:
    where: tuple[str, ...] = (event.where,) if event.where else ()
    if event.kernels is None or event.work is None:
        name = "cached" if event.hit else "the whole graph" if event.kind == "launch" else ""
        rest = event.backend, where, event.start, event.seconds, event.nbytes
        yield Span("kernel" if event.kind == "launch" else event.kind, name, *rest)
        return
    for kernel in event.kernels:
        lines = lines_of(kernel.steps, event.work.graph, event.work.lines) or where
        rest = event.backend, lines, kernel.start, kernel.seconds, kernel.nbytes
        yield Span("kernel", kernel.summary, *rest, kernel.launches)
