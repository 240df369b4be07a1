"""`profile`: runs a program, and says where its time and its bytes went."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TypeVar

from gpudsl.base.location import joined
from gpudsl.effects.program import GPU
from gpudsl.effects.runloop import run
from gpudsl.graph.graph import Path
from gpudsl.reports.attribution import common_scope, lines_of, main_scope
from gpudsl.reports.drawing import titled
from gpudsl.reports.profile import KernelTime, Profile, Span, TimedGraph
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
    spans, lanes, scopes = list[Span](), list[str](), list[str]()
    attribution = _Attribution()
    for event, lane in sorted(events, key=lambda pair: pair[0].start):
        for span, scope in _spans(event, attribution):
            spans.append(span._replace(start=span.start - began))
            lanes.append(lane)
            scopes.append(scope)
    timed = (event for event, _ in events if event.kernels)
    slowest = max(timed, key=lambda event: event.seconds, default=None)
    graph = _timed_graph(slowest, attribution) if slowest else None
    return Profile(result, seconds, tuple(spans), graph, tuple(lanes), tuple(scopes))


class _Attribution:
    """Finds the lines and scopes of kernels, once for all the calls of a traced function."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[tuple[str, ...], str]] = {}

    def of(self, event: Event, steps: tuple[Path, ...] | None) -> tuple[tuple[str, ...], str]:
        """For the kernel of `event` that computes `steps`, or with None for its whole graph."""
        assert event.work
        graph, _, _, lines = event.work
        if (key := (id(graph), id(lines), steps)) not in self._known:
            self._known[key] = (
                ((), common_scope(graph, lines))
                if steps is None
                else (lines_of(steps, graph, lines), main_scope(steps, graph, lines))
            )
        where, scope = self._known[key]
        # Work that no line of the user's has built, as by `.map(gd.exp)`, is that of its effect.
        is_within = event.is_traced or (steps is not None and not where)
        return where or _line_of(event), joined(event.scope * is_within, scope)


def _line_of(event: Event) -> tuple[str, ...]:
    return (event.where,) if event.where else ()


def _timed_graph(event: Event, attribution: _Attribution) -> TimedGraph:
    assert event.work

    def title(x: KernelTime) -> str:
        return titled(f"{x.emitter}: {1e3 * x.seconds:.3f} ms", attribution.of(event, x.steps)[1])

    return event.work, [(title(x), x.steps) for x in event.kernels or ()]


def _spans(event: Event, attribution: _Attribution) -> Iterator[tuple[Span, str]]:
    """The spans of an event, each with its scope."""
    backend, times = event.backend, (event.start, event.seconds, event.nbytes)
    if event.kind != "launch":
        name = "cached" if event.hit else ""
        yield Span(event.kind, name, backend, _line_of(event), *times), event.scope
    elif event.kernels is None:
        where, scope = attribution.of(event, None)
        yield Span("kernel", "the whole graph", backend, where, *times), scope
    for x in event.kernels or ():
        where, scope = attribution.of(event, x.steps)
        rest = x.start, x.seconds, x.nbytes, x.launches
        yield Span("kernel", x.summary, backend, where, *rest), scope
