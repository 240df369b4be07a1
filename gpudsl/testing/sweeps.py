"""`fault_sweep`: runs a program once for each of its effects, with that one failing."""

import gc
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpudsl.base import trees
from gpudsl.base.text import printable, table
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.effects.runloop import run
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.session import Session, Target, redirected
from gpudsl.testing.doubles import Cue, Double, Effect, Held, Kind, as_cue, error_for
from gpudsl.testing.outcomes import on_the_host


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
    """It is true if it is `ok`, and prints as a table.

    Attributes:
        clean: The outcome with no fault.
        faults: One for each effect of that run, in order.
    """

    clean: GPUResult[Any]
    faults: tuple[Fault, ...]

    @property
    def ok(self) -> bool:
        """Whether the program succeeds with no fault, and every run with one is `ok`."""
        return not isinstance(self.clean, GPUFailed) and all(each.ok for each in self.faults)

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


class _Script:
    """What all the interpreters of one run share."""

    def __init__(self, cue: tuple[Kind, int] | None, error: Cue) -> None:
        self.cue, self.error = cue, error
        self.counts = Counter[Kind]()
        self.seen: list[tuple[Kind, int]] = []
        self.held = weakref.WeakSet[Held]()


class _Scripted(Double):
    def __init__(self, target: str | Interpreter, script: _Script) -> None:
        super().__init__(target)
        self._script = script

    def _before(self, effect: Effect) -> None:
        script = self._script
        script.counts[effect.kind] += 1
        script.seen.append(now := (effect.kind, script.counts[effect.kind]))
        if now == script.cue:
            raise error_for(script.error, *now)

    def _hold(self, buffer: Any, nbytes: int) -> Held:
        self._script.held.add(made := Held(buffer, nbytes))
        return made


def fault_sweep(program: GPU[Any], on: Target | None = None, *, error: Cue = None) -> Sweep:
    """Fails each open, upload, compile, launch and download in turn, wherever the program runs it.

    Args:
        program: It is run once for each.
        on: As for `run`.
        error: An error or a kind, such as `OutOfMemory`, in place of each effect's usual one.

    Raises:
        InvalidArgument: If `program` is not one, or `error` is not a `GPUError`.
    """
    if not isinstance(program, GPU):
        raise not_a_program("what fault_sweep was given", program)
    clean, _, _, seen = _attempt(program, on, _Script(None, as_cue(error)))
    if isinstance(clean, Exception):
        raise clean
    if isinstance(clean, GPUFailed):
        return Sweep(clean, ())
    runs = ((each, _attempt(program, on, _Script(each, error))) for each in seen)
    return Sweep(clean, tuple(Fault(kind, nth, a, b, c) for (kind, nth), (a, b, c, _) in runs))


def _attempt(
    program: GPU[Any], on: Target | None, script: _Script
) -> tuple[GPUResult[Any] | Exception, int, int, list[tuple[Kind, int]]]:
    doubles: dict[str | Interpreter, _Scripted] = {}
    outcome: GPUResult[Any] | Exception
    with redirected(lambda x: doubles.setdefault(x, _Scripted(x, script))) as redirect:
        try:
            outcome = run(program, on)
        except Exception as raised:
            outcome = raised.with_traceback(None)
            outcome.__context__ = None
    seen, script.cue = list(script.seen), None
    if not isinstance(outcome, Exception):
        outcome = on_the_host(outcome)
    returned = trees.leaves_in(outcome, Session)
    left = sum(
        not x.closed and bool(x._connections()) and x not in returned for x in redirect.opened
    )
    del redirect
    doubles.clear()
    if script.held:
        gc.collect()
    return outcome, sum(each.nbytes for each in script.held), left, seen
