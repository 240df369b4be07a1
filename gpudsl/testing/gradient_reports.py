"""`GradReport`: what `check_grads` gives, and how it prints."""

from dataclasses import dataclass

from gpudsl.base.text import printable
from gpudsl.testing.reports import Report


@dataclass(frozen=True, repr=False, kw_only=True)
class GradReport(Report):
    """What `check_grads` gives. It is true if it is `ok`, and prints as a few lines.

    Its `verdict` is `rounding` or `diverged`. Unless the fault is the interpreter's, `index` is the
    place in `argument`, and `values` has the derivative there and then its finite difference.
    `actual` and `expected` are the outcomes of the derivative on the target and on the oracle.

    Attributes:
        mode: The derivative in question: `reverse`, `forward`, or for a higher order the outermost
            first, as in `forward over reverse`.
        argument: The tensor that it is taken by, as in `args[0]['w']`.
        output: In forward mode, the element that it is taken of, as in `result[1] at [2]`.
    """

    mode: str | None = None
    argument: str | None = None
    output: str | None = None
    _against_oracle: Report | None = None

    def __repr__(self) -> str:
        rows = {"mode": self.mode, "of": self.output, "by": self.argument}
        if (found := self._result) and self._against_oracle is None:
            rows["by"] = self.argument and placed(self.argument, found.index)
            if found.actual is not None:
                allowed = "" if found.allowed is None else f" (allowed: {found.allowed:.2g})"
                actual, expected = f"{found.actual:.7g}", f"{found.expected:.7g}"
                rows["derivative"] = f"is {actual}, and by finite differences {expected}{allowed}"
        rows["note"] = self._note
        lines = [printable(f"{self.target} {self._headline}")]
        lines += [f"  {name:10} {printable(text)}" for name, text in rows.items() if text]
        if self._against_oracle is not None:
            lines += repr(self._against_oracle).splitlines()[1:]
        return "\n".join(lines)


def placed(name: str, index: tuple[int, ...] | None) -> str:
    """The words for one element of a tensor."""
    return f"{name} at {list(index)}" if index else name
