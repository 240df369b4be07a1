"""Mixed-radix digits of a position, which say where an element was before its axes were merged.

If axes of lengths `(n, 64)` become one, element `i` of that was at `(i // 64, i % 64)`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Digit(NamedTuple):
    """`weight * (i // divisor % modulus)`. The leading digit of a position has no modulus."""

    divisor: int
    modulus: int | None
    weight: int

    def of(self, position: int) -> int:
        """Its value for one position."""
        quotient = position // self.divisor
        return self.weight * (quotient % self.modulus if self.modulus else quotient)

    def settings(self, length: int) -> int:
        """How many values it takes, along an axis of `length` positions."""
        return self.modulus or length // self.divisor

    def spelled(self, position: str) -> str:
        """As Python would compute it."""
        text = position + f" // {self.divisor}" * (self.divisor > 1)
        text += f" % {self.modulus}" * bool(self.modulus)
        return text if self.weight == 1 else f"{text} * {self.weight}"


class Progression(NamedTuple):
    """The sum of `digits`, at positions `step` apart from some multiple of `alignment`."""

    digits: Sequence[Digit]
    step: int
    alignment: int

    def pattern(self, lanes: int) -> list[int]:
        """The sums at so many positions, counted from 0."""
        return [sum(x.of(lane * self.step) for x in self.digits) for lane in range(lanes)]

    def repeats_every(self, lanes: int) -> bool:
        """Whether in each run of `lanes` positions, the sums are the first plus `pattern(lanes)`.

        They are if adding a lane's distance to the start of its run carries out of no digit.
        """
        start = math.gcd(self.alignment, lanes * self.step)
        radices = (x.divisor * n for x in self.digits for n in (1, x.modulus or 1))
        return self.step >= 0 and all(
            lane * self.step % radix < math.gcd(start, radix)
            for radix in radices
            for lane in range(lanes)
        )


def stride_of(digits: Sequence[Digit]) -> int | None:
    """The constant that the digits multiply a position by, or None if they do anything else."""
    if not digits:
        return 0
    return digits[0].weight if digits[0][:2] == (1, None) else None


def combined_pattern(progressions: Iterable[Progression], lanes: int) -> list[int]:
    """The sum of their patterns."""
    patterns = ([0] * lanes, *(x.pattern(lanes) for x in progressions))
    return [sum(column) for column in zip(*patterns, strict=True)]


def dense_run(progressions: Sequence[Progression], lanes: int) -> int:
    """The most of `lanes` whose sums are a fixed shuffle of at most as many consecutive numbers."""
    while lanes > 1 and not (
        all(x.repeats_every(lanes) for x in progressions)
        and all(0 <= x < lanes for x in combined_pattern(progressions, lanes))
    ):
        lanes //= 2
    return lanes
