"""Finds the element of an argument whose derivative differs from finite differences.

It is group testing, all in float64. One probe moves a whole group of elements in a random
direction, which checks them all at once. A group that disagrees, or whose finite difference is
unreliable, is halved, down to single elements. Elements are grouped by magnitude, so that zeros,
ties and those that need a small step end up together.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.errors import GPUError
from gpudsl.interpreters.cpu.scalars import wide
from gpudsl.testing.differences import FIRST_STEP, LEAST_STEP, Line, Slope
from gpudsl.testing.widening import Widened

Doubt: TypeAlias = Literal["rough", "noisy", "isolated"]

_MOST_PROBES = 96  # For unreliable groups. Those that disagree get as many again.
_GOAL = 1e-4  # The error sought in a finite difference, as a share of one typical element's effect.
_BLIND = 1e-2  # With an error of this share, a subtly wrong derivative would pass.
_RTOL = 1e-9  # Covers the rounding of a derivative in float64, unless it cancels.
_MOST_STEP = 2.0**-6  # As a share of an element, or of 1 if that is more.
_NUDGE = 2.0**-30  # A move by this share breaks ties, and changes no smooth function's slope.
_MARGIN = 4  # The error allowed, as a multiple of the largest move in perturbed runs.
_SEEDS = range(4, 12)  # Those from 4 up perturb each element independently.


class Mismatch(NamedTuple):
    """A wrong derivative by one `element` of argument `leaf`. Positions are flat.

    In forward mode it is that of one `output`, and in reverse mode, where that is None, that of
    their weighted sum.
    """

    leaf: int
    element: int
    output: int | None
    actual: float
    expected: float
    allowed: float


class Unchecked(NamedTuple):
    """The flat positions in argument `leaf` about which finite differences say nothing, and why."""

    doubt: Doubt
    leaf: int
    elements: Array


class _Group(NamedTuple):
    leaf: int
    elements: Array

    def halves(self) -> list["_Group"]:
        return [_Group(self.leaf, part) for part in np.array_split(self.elements, 2)]


def weights(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Random numbers from 1/2 to 1 in magnitude, which every float type holds exactly."""
    return np.asarray(random.choice([-1, 1], shape) * random.integers(128, 256, shape) / 256)


class Prober:
    """Compares the derivatives of `f` at `point` with its finite differences.

    Args:
        f: The function.
        point: Its arguments.
        cotangent: The weight of each of its outputs. Those with none are not compared.
        reverse: From the arguments to the gradient of that weighted sum.
        forward: From the arguments and their tangents to the outputs' tangents.

    Attributes:
        unchecked: What `search` has had to leave out.
    """

    def __init__(
        self,
        f: Widened,
        point: Sequence[Array],
        cotangent: Array,
        reverse: Widened,
        forward: Widened,
    ) -> None:
        self._f, self._reverse, self._forward = f, reverse, forward
        self._point, self._random = list(map(wide, point)), np.random.default_rng(1)
        self._compared = np.flatnonzero(cotangent)
        self._cotangent = cotangent[self._compared]
        self._starts = np.cumsum([0, *(x.size for x in point)])
        self._weights = [weights(self._random, (x.size,)) for x in point]
        self._groups = [
            _Group(leaf, order[np.isfinite(x.ravel()[order])])
            for leaf, x in enumerate(self._point)
            for order in [np.argsort(abs(x), axis=None, kind="stable")]
            if np.isfinite(x).any()
        ]
        self._noise = self._rounding_error()[self._compared]
        self._other_gradients: list[Array] = []
        self.unchecked: list[Unchecked] = []

    def search(self) -> Mismatch | None:
        """The first wrong derivative that it finds."""
        queue, probes = deque(self._groups), 0
        largest = max((self._effects(group).max(initial=0) for group in queue), default=0)
        while queue:
            group, probes = queue.popleft(), probes + 1
            if probes > len(self._groups) + 2 * _MOST_PROBES:
                self.unchecked.append(Unchecked("rough", *group))
                continue
            effects, is_single = self._effects(group), len(group.elements) == 1
            typical = float(np.median(effects)) if len(effects) else 0.0
            slope = self._slope(group, typical, FIRST_STEP)
            if self._mismatch(group, slope):
                if not is_single:
                    queue.extendleft(group.halves())
                    continue
                # From the least step up, so that no feature narrower than a step is missed.
                slope = self._slope(group, 0, LEAST_STEP)
                if found := self._mismatch(group, slope):
                    if not self._is_isolated(group, found):
                        return found
                    self.unchecked.append(Unchecked("isolated", *group))
                    continue
            if self._error_of_sum(np.where(slope.is_rough, slope.error, 0)) > _BLIND * typical:
                if is_single or probes + len(queue) > len(self._groups) + _MOST_PROBES:
                    self.unchecked.append(Unchecked("rough", *group))
                else:
                    queue.extend(group.halves())
            elif self._error_of_sum(slope.error) > _BLIND * largest > 0:
                self.unchecked.append(Unchecked("noisy", *group))
        return None

    def _direction(self, group: _Group) -> Array:
        """How far each element of the group moves: by its own magnitude, or by a typical one."""
        sizes = abs(self._point[group.leaf].ravel()[group.elements])
        typical = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 1
        exponents = np.frexp(np.maximum(sizes, typical))[1] - 1
        return np.asarray(np.ldexp(self._weights[group.leaf][group.elements], exponents))

    def _tangents(self, group: _Group) -> list[Array]:
        tangents = [np.zeros(x.shape) for x in self._point]
        tangents[group.leaf].flat[group.elements] = self._direction(group)
        return tangents

    def _terms(self, group: _Group, gradient: Array) -> Array:
        """What each element's move adds to the weighted sum, according to `gradient`."""
        own = gradient[self._starts[group.leaf] + group.elements]
        return np.asarray(own * self._direction(group))

    def _effects(self, group: _Group) -> Array:
        sizes = abs(self._terms(group, self._reverse.value))
        return np.asarray(sizes[np.isfinite(sizes) & (sizes > 0)])

    def _nudged(self) -> list[Array]:
        """A random point very near ours, at which nothing ties and no step is exact."""
        point = [x.copy() for x in self._point]
        for group in self._groups:
            moves = self._direction(group) * self._random.uniform(-1, 1, len(group.elements))
            own = point[group.leaf].ravel()[group.elements]
            moves = np.where(own == 0, moves, own * self._random.uniform(-1, 1, len(own)))
            point[group.leaf].flat[group.elements] = own + _NUDGE * moves
        return point

    def _rounding_error(self) -> Array:
        f, moves = self._f, []
        for seed in _SEEDS[:2]:
            point = self._nudged()
            moves.append(_or_nan(f, f.perturbed, point, seed) - _or_nan(f, f, point))
        return _largest(moves)

    def _slope(self, group: _Group, typical: float, first_step: float) -> Slope:
        tangent, f = self._tangents(group)[group.leaf], self._f

        def along(step: float) -> Array:
            point = list(self._point)
            point[group.leaf] = np.asarray(point[group.leaf] + step * tangent)
            return np.asarray(_or_nan(f, f, point)[self._compared])

        line = Line(along, f.value[self._compared], self._noise)
        goal = _GOAL * typical / math.sqrt(len(self._compared))
        return line.slope(goal, first_step, _MOST_STEP / min(abs(tangent).max(), 1))

    def _error_of_sum(self, errors: Array) -> float:
        """The weights have random signs, so many errors add up as a random walk does."""
        terms = abs(self._cotangent) * errors
        return float(min(terms.sum(), _MARGIN * np.hypot.reduce(terms)))

    def _mismatch(self, group: _Group, slope: Slope) -> Mismatch | None:
        """Its values are per unit of the group's first element."""
        found = self._in_reverse(group, slope) or self._in_forward(group, slope)
        if found is None:
            return None
        (output, actual, expected, allowed), unit = found, self._direction(group)[0]
        values = actual / unit, expected / unit + 0.0, allowed / abs(unit)
        return Mismatch(group.leaf, int(group.elements[0]), output, *values)

    def _in_reverse(self, group: _Group, slope: Slope) -> tuple[None, float, float, float] | None:
        terms, expected = (
            self._terms(group, self._reverse.value),
            float(self._cotangent @ slope.value),
        )
        actual = terms.sum()
        allowed = self._error_of_sum(slope.error) + _RTOL * _largest([terms]).sum()
        if not _differs(actual, expected, allowed, slope.is_rough.any()):
            return None
        run = partial(_or_nan, self._reverse, self._reverse.with_other_constants, self._point)
        self._other_gradients = self._other_gradients or list(map(run, _SEEDS))
        moves = [self._terms(group, other).sum() - actual for other in self._other_gradients]
        allowed += _MARGIN * float(_largest(moves))
        is_wrong = _differs(actual, expected, allowed, slope.is_rough.any())
        return (None, actual, expected, allowed) if is_wrong else None

    def _in_forward(self, group: _Group, slope: Slope) -> tuple[int, float, float, float] | None:
        forward, arguments = self._forward, [*self._point, *self._tangents(group)]
        actual = _or_nan(forward, partial(forward, holding=False), arguments)[self._compared]
        allowed = slope.error + _RTOL * abs(slope.value)
        if not _differs(actual, slope.value, allowed, slope.is_rough).any():
            return None
        others = (_or_nan(forward, forward.with_other_constants, arguments, k) for k in _SEEDS)
        allowed += _MARGIN * _largest([other[self._compared] - actual for other in others])
        for k in np.flatnonzero(_differs(actual, slope.value, allowed, slope.is_rough))[:1]:
            return int(self._compared[k]), actual[k], slope.value[k], allowed[k]
        return None

    def _is_isolated(self, group: _Group, found: Mismatch) -> bool:
        """Whether the derivative jumps at the point, so that a convention has decided it there."""
        if found.output is None:
            f, tangents, at = self._reverse, [], self._starts[found.leaf] + found.element
        else:
            unit = self._direction(group)[0]
            f, tangents, at = self._forward, [x / unit for x in self._tangents(group)], found.output
        run = partial(_or_nan, f, partial(f, holding=False))
        jumps = [run([*self._nudged(), *tangents])[at] - found.actual for _ in _SEEDS]
        return bool(_largest(jumps) > abs(found.actual - found.expected) / 2)


def _differs(actual: Any, expected: Any, allowed: Any, is_rough: Any) -> Array:
    """Where the function is rough, its derivative may rightly be infinite or NaN."""
    is_far = abs(actual - expected) > allowed
    return np.asarray(np.where(np.isfinite(actual), is_far, ~is_rough))


def _largest(moves: Sequence[Array]) -> Array:
    """For each element, the largest finite magnitude among `moves`."""
    sizes = abs(np.asarray(moves))
    return np.asarray(sizes.max(axis=0, where=np.isfinite(sizes), initial=0))


def _or_nan(f: Widened, run: Callable[..., Array], *arguments: object) -> Array:
    """One run of `f`. A point at which it fails is outside its domain."""
    try:
        return run(*arguments)
    except GPUError:
        return np.full(f.value.shape, np.nan)
