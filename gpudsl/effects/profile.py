"""`profile`: runs a program, and says where its time and its bytes went."""

import time
from collections.abc import Iterator
from typing import TypeVar

from gpudsl.effects.program import GPU
from gpudsl.effects.runloop import run
from gpudsl.reports.plan import lines_of
from gpudsl.reports.profile import Profile, Span, TimedGraph
from gpudsl.runtime.observing import Event, observing
from gpudsl.runtime.session import Target

__all__ = ["Profile", "Span", "profile"]

A = TypeVar("A")


def profile(program: GPU[A], on: Target | None = None) -> Profile[A]:
    """Runs `program`, and times each compile, transfer and kernel.

    The host waits for every kernel, so a loop of short ones takes longer than it does under `run`.
    """
    began, spans = time.perf_counter(), list[Span]()
    launches: list[tuple[float, TimedGraph]] = []

    def record(event: Event) -> None:
        nonlocal began
        recording_began = time.perf_counter()
        spans.extend(x._replace(start=x.start - began) for x in _spans(event))
        if event.work and event.kernels:
            titles = [(f"{x.emitter}: {1e3 * x.seconds:.3f} ms", x.steps) for x in event.kernels]
            launches.append((event.seconds, (event.work._replace(inputs=[]), titles)))
            launches[:] = [max(launches, key=lambda launch: launch[0])]
        began += time.perf_counter() - recording_began  # Recording is not the program's time.

    with observing(record, kernel_times=True):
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
    for kernel in event.kernels:
        lines = lines_of(kernel.steps, event.work.graph, event.work.lines) or where
        rest = event.backend, lines, kernel.start, kernel.seconds, kernel.nbytes
        yield Span("kernel", kernel.summary, *rest, kernel.launches)
