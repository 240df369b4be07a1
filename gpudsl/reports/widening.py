"""`Widening`: a line at which float32 or half work becomes float64, and its text in a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpudsl.base.float64_causes import CAUSES, Cause
from gpudsl.base.text import format_lines, printable


@dataclass(frozen=True)
class Widening:
    """A line at which float32 or half work becomes float64, at twice the cost or more.

    Attributes:
        where: The user's `file:line`. None if it is not known.
        cause: What that work meets: a float64 `scalar`, such as NumPy's, or `array`; a tensor of
            the `default` dtype, or a `where` of two Python floats; a loop's `carry`; `integers`;
            an explicit `cast`; float64 within a `kernel`; or work that widened `earlier`.
        origin: The line that made that.
    """

    where: str | None
    cause: Cause
    origin: str | None

    def __str__(self) -> str:
        what, advice = CAUSES[self.cause]
        origin = f", from {_place([self.origin])}" * (self.origin not in (None, self.where))
        return printable(f"{_place([self.where])}: {what}{origin}: {advice}")


def notes(widenings: Sequence[Widening]) -> Iterator[str]:
    """A heading and a line of text for each. Those that follow from earlier ones share a line."""
    if widenings:
        yield "float32 or half work widens to float64:"
    yield from (f"  {x}" for x in widenings if x.cause != "earlier")
    if following := [x.where for x in widenings if x.cause == "earlier"]:
        yield printable(f"  {_place(following)}: {CAUSES['earlier'][0]}")


def _place(lines: Sequence[str | None]) -> str:
    return format_lines([x for x in lines if x]) or "an unknown line"
