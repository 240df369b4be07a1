"""Central finite differences that choose their own step, and bound their own error.

Five points on a line give a slope, by Richardson extrapolation, and their third and fourth
differences. Those are small where the function is smooth, and as large as the slope's error where a
kink or a jump lies between the points. So they bound the truncation error. While that exceeds the
rounding error the step shrinks, and otherwise it grows. Each element of the result has its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpudsl.base.casting import Array

# Powers of two, so that a direction of eight bits moves a point exactly.
FIRST_STEP, LEAST_STEP, _RATIO = 2.0**-18, 2.0**-42, 2.0**6
_EPSILON = float(np.finfo(np.float64).eps)
_NOISE_GAIN = 8  # How much a fourth difference magnifies independent errors.
_CONVERGED = 1e-6  # A truncation error that falls to this share of itself comes from no kink.


class Slope(NamedTuple):
    """For each element of a result, a derivative and a bound on its error, which may be infinite.

    `is_rough` marks those whose bound a kink, a jump or the edge of a domain has kept large.
    """

    value: Array
    error: Array
    is_rough: Array


class Line(NamedTuple):
    """A function of one number, `along`, with its value at 0 and the rounding error of that."""

    along: Callable[[float], Array]
    origin: Array
    noise: Array

    def slope(self, goal: float, first_step: float, most_step: float) -> Slope:
        """The derivative at 0. The step changes until the error is within `goal`, if it can."""
        first = self._at_step(first_step)
        value, error, is_rough = self._shrinking(first, first_step, goal)
        growing, step = ~first.is_rough & (error > goal), first_step
        while growing.any() and (step := step * _RATIO) <= most_step:
            new = self._at_step(step)
            growing &= (new.error < error) & (abs(new.value - value) <= error)
            value, error = np.where(growing, new.value, value), np.where(growing, new.error, error)
            growing &= ~new.is_rough & (error > goal)
        return Slope(value, error, is_rough)

    def _shrinking(self, first: Slope, step: float, goal: float) -> Slope:
        value, error, _ = first
        shrinking = is_rough = first.is_rough & (error > goal)
        converged = np.where(np.isfinite(error), _CONVERGED * error, 0)
        while shrinking.any() and (step := step / _RATIO) >= LEAST_STEP:
            new = self._at_step(step)
            # The last step is still the better if rounding spoils this one, which confirms it.
            is_worse = ~new.is_rough & (new.error > error) & (abs(new.value - value) <= new.error)
            taken = shrinking & ~is_worse
            value, error = np.where(taken, new.value, value), np.where(taken, new.error, error)
            is_rough = is_rough & (error > goal) & ~(new.is_rough & (error <= converged))
            shrinking = shrinking & is_rough & new.is_rough
        return Slope(value, error, is_rough)

    def _at_step(self, step: float) -> Slope:
        points = np.stack([self.along(k * step) for k in (-2, -1, 1, 2)])
        far_left, left, right, far_right = points - self.origin
        near, far = (right - left) / (2 * step), (far_right - far_left) / (4 * step)
        truncation = abs(near - far) + abs(far_left + far_right - 4 * (left + right)) / step
        rounding = _NOISE_GAIN * (self.noise + _EPSILON * abs(points).max(axis=0)) / step
        value, error = near + (near - far) / 3, truncation + rounding
        is_finite = np.isfinite(value) & np.isfinite(error)
        return Slope(
            np.where(is_finite, value, 0),
            np.where(is_finite, error, np.inf),
            ~is_finite | (truncation > rounding),
        )
