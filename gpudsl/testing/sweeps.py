"""`fault_sweep`: runs a program once for each of its effects, with that one failing."""

import gc
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpudsl.base import trees
from gpudsl.base.errors import GPUError
from gpudsl.base.text import printable, table
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.effects.runloop import run
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.observing import Kind
from gpudsl.runtime.regions import RegionPath, current_path, tracked
from gpudsl.runtime.session import Session, Target, redirected
from gpudsl.testing.cases import downloaded
from gpudsl.testing.doubles import Effect, ErrorSpec, Proxy, WrappedBuffer, checked_error, error_for


class Fault(NamedTuple):
    """One run, in which the `nth` effect of a kind failed.

    Attributes:
        outcome: What `run` gave, with arrays for tensors, or the exception that it raised.
        leaked_bytes: Of buffers that were still held once the outcome had been dropped.
        open_sessions: That the program opened, and neither closed nor returned.
    """

    effect: Kind
    nth: int
    outcome: GPUResult[Any] | Exception
    leaked_bytes: int
    open_sessions: int

    @property
    def ok(self) -> bool:
        """Whether it ended in a value or a typed failure, and leaked nothing."""
        return not (isinstance(self.outcome, Exception) or self.leaked_bytes or self.open_sessions)


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `fault_sweep` gives. It is true if it is `ok`, and prints as a table.

    Attributes:
        clean: The outcome with no fault.
        faults: One for each effect of that run, in order.
    """

    clean: GPUResult[Any]
    faults: tuple[Fault, ...]

    @property
    def ok(self) -> bool:
        """Whether the program succeeds with no fault, and every run with one is `ok`."""
        return not isinstance(self.clean, GPUFailed) and all(fault.ok for fault in self.faults)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if isinstance(self.clean, GPUFailed):
            return printable(f"the program fails with no fault: {self.clean.failure()}")
        rows = []
        for effect, nth, outcome, nbytes, sessions in self.faults:
            what = "recovered"
            if isinstance(outcome, Exception):
                what = f"raised {outcome!r}"
            elif isinstance(outcome, GPUFailed):
                what = type(outcome.failure()).__name__
            counts = {"bytes": nbytes, "open session(s)": sessions}
            leaks = ", ".join(f"{count:,} {unit}" for unit, count in counts.items() if count)
            rows.append([f"{effect} {nth}", what, leaks or "none"])
        return table(["fault", "outcome", "leak"], rows, ())


class _Site(NamedTuple):
    """An effect, named in a way that does not depend on the timing of concurrent regions."""

    region: RegionPath
    kind: Kind
    nth: int


class _Injection:
    """The fault to inject in one run, and the effects and buffers that its interpreters see."""

    def __init__(self, fault: tuple[_Site, GPUError] | None) -> None:
        self.fault = fault
        self.counts = defaultdict[tuple[RegionPath, Kind], Iterator[int]](itertools.count)
        self.seen: list[_Site] = []
        self.buffers = weakref.WeakSet[WrappedBuffer]()


class _Injecting(Proxy):
    def __init__(self, target: str | Interpreter, injection: _Injection) -> None:
        super().__init__(target)
        self._injection = injection

    def _before(self, effect: Effect) -> None:
        injection, kind = self._injection, effect.kind
        # Whichever region comes first opens or compiles for all.
        region = () if kind in ("open", "compile") else current_path()
        injection.seen.append(site := _Site(region, kind, next(injection.counts[region, kind])))
        if injection.fault and site == injection.fault[0]:
            raise injection.fault[1]._detached()

    def _wrap(self, buffer: Any, nbytes: int) -> WrappedBuffer:
        self._injection.buffers.add(wrapped := WrappedBuffer(buffer, nbytes))
        return wrapped


def fault_sweep(program: GPU[Any], on: Target | None = None, *, error: ErrorSpec = None) -> Sweep:
    """Fails each open, upload, compile, launch and download in turn, wherever the program runs it.

    Args:
        program: It is run once with no fault, and then once for each effect of that run.
        on: As for `run`.
        error: An error or a kind, such as `OutOfMemory`, in place of each effect's usual one.

    Raises:
        InvalidArgument: If `program` is not one, or `error` is not a `GPUError`.
    """
    if not isinstance(program, GPU):
        raise not_a_program("what fault_sweep was given", program)
    checked_error(error)
    clean, _, _, seen = _attempt(program, on, _Injection(None))
    if isinstance(clean, Exception):
        raise clean
    if isinstance(clean, GPUFailed):
        return Sweep(clean, ())
    faults, counts = [], Counter[Kind]()
    for site in seen:
        counts[kind := site.kind] += 1
        injection = _Injection((site, error_for(error, kind, counts[kind])))
        outcome, leaked, open_sessions, reached = _attempt(program, on, injection)
        if site in reached:  # Work that was ahead of its time may be cancelled before it.
            faults.append(Fault(kind, counts[kind], outcome, leaked, open_sessions))
    return Sweep(clean, tuple(faults))


def _attempt(
    program: GPU[Any], on: Target | None, injection: _Injection
) -> tuple[GPUResult[Any] | Exception, int, int, list[_Site]]:
    """Runs `program` once, and gives its outcome, leaked bytes, open sessions and effects."""
    proxies: dict[str | Interpreter, _Injecting] = {}
    outcome: GPUResult[Any] | Exception
    with redirected(lambda x: proxies.setdefault(x, _Injecting(x, injection))) as redirect:
        try:
            with tracked():
                outcome = run(program, on)
        except Exception as raised:
            outcome = raised.with_traceback(None)
            outcome.__context__ = None
    seen, injection.fault = list(injection.seen), None
    if not isinstance(outcome, Exception):
        outcome = downloaded(outcome)
    returned = trees.leaves_in(outcome, Session)
    open_sessions = sum(
        not x.closed and bool(x._connections()) and x not in returned for x in redirect.opened
    )
    del redirect
    proxies.clear()
    if injection.buffers:
        gc.collect()
    return outcome, sum(buffer.nbytes for buffer in injection.buffers), open_sessions, seen
