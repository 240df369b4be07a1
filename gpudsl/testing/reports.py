"""`Report`: what `check` gives, and how it prints."""

from dataclasses import dataclass, field, replace
from typing import Any

from returns.pipeline import is_successful

from gpudsl.base.errors import GPUError
from gpudsl.base.text import printable, source_at
from gpudsl.effects.results import GPUResult
from gpudsl.testing.associativity import Counterexample
from gpudsl.testing.judging import Difference, Verdict

_HEADLINES = {
    "identical": "agrees with the oracle, bit for bit",
    "rounding": "agrees with the oracle, within rounding",
    "chaotic": "drifts from the oracle because the program is chaotic: it magnifies rounding",
    "diverged": "diverges from the oracle",
}
_SEQUENTIAL_LOOP = "gd.scan_loop"  # What to use for a function that is not associative.
_INCONCLUSIVE = "differs from the oracle, and the check is inconclusive"
_SHOWS_NOTHING = (
    "this shows nothing about {}: the allowed error is about as large as the values. "
    "Check it in a wider float type, or in smaller parts"
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` gives. It is true if it is `ok`, and prints as a few lines.

    Attributes:
        verdict: `identical`, `rounding`, `chaotic` or `diverged`.
        target: The names of the interpreters that ran the program.
        actual: The target's outcome, with arrays for tensors.
        expected: The oracle's.
        where: The user's `file:line` that built the first operation at fault.
        operation: Its name, dtype and shape.
        kernel: The number and summary of the first kernel that computes it.
        index: Of its first wrong element.
        values: That element on the target and on the oracle.
        reproducer: A script that fails in the same way, with few operations and little data.
        operations: How many operations that has.
        inconclusive: The report is `ok`, but the error allowed in a result is about as large as
            its values (a tenth or more of most of them), so a wrong one would have passed too.
    """

    verdict: Verdict
    target: str
    actual: GPUResult[Any]
    expected: GPUResult[Any]
    where: str | None = None
    operation: str | None = None
    kernel: str | None = None
    reproducer: str | None = None
    operations: int = 0
    _result: Difference | None = None
    _fault: Difference | None = None
    _note: str = ""
    inconclusive: bool = field(default=False, kw_only=True)
    _headline: str = field(default="", kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the target did nothing that the semantics forbid."""
        return self.verdict != "diverged"

    @property
    def index(self) -> tuple[int, ...] | None:
        difference = self._fault or self._result
        return difference.index if difference else None

    @property
    def values(self) -> tuple[Any, Any] | None:
        difference = self._fault or self._result
        return (difference.actual, difference.expected) if difference else None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = {
            "result": self._result and self._described(self._result.leaf, self._result),
            "operation": self.operation,
            "line": self.where and f"{self.where}  {source_at(self.where)}".rstrip(),
            "kernel": self.kernel,
            "there": self._fault and self._described("", self._fault),
            "note": self._note,
        }
        headline = self._headline or _HEADLINES[self.verdict]
        if self.verdict == "identical" and not is_successful(self.actual):
            headline, rows["note"] = "fails as the oracle does", str(self.actual.failure())
        if self.inconclusive and self._result:
            rows["note"] = _SHOWS_NOTHING.format(self._result.leaf)
            headline = _INCONCLUSIVE if self.verdict == "rounding" else headline
        lines = [printable(f"{self.target} {headline}")]
        lines += [f"  {name:10} {printable(text)}" for name, text in rows.items() if text]
        if self.reproducer:
            size = f"{self.operations} operation(s)"
            lines.append(f"  .reproducer is a script of {size} that fails too")
        return "\n".join(lines)

    def _not_associative(self, found: Counterexample, where: str | None) -> "Report":
        _, name, operands, left, right = found
        a, b, c, left, right = (
            f"({', '.join(map(str, x))})" if isinstance(x, tuple) else str(x)
            for x in (*operands, left, right)
        )
        return replace(
            self,
            verdict="diverged",
            inconclusive=False,
            where=where,
            operation=name,
            _result=None,
            _headline=f"has no one right answer: the function given to {name} is not associative",
            _note=f"for a = {a}, b = {b} and c = {c}, f(f(a, b), c) is {left} but f(a, f(b, c)) is "
            f"{right}. gd.{name} groups as it likes: to go in order, use {_SEQUENTIAL_LOOP}",
        )

    def _described(self, leaf: str, difference: Difference) -> str:
        _, actual, expected, index, allowed, count, size = difference
        a, b = (
            f"{type(x).__name__}: {x}" if isinstance(x, GPUError) else str(x)
            for x in (actual, expected)
        )
        if index is None:
            return f"{leaf or 'it'} is {a}, and on the oracle {b}"
        place = f"{leaf} at {list(index)}".strip() if index else leaf or "it"
        extent = f"{count:,} of {size:,}; allowed: {allowed:.2g}"
        return f"{place} is {a}, and on the oracle {b} ({extent})"
