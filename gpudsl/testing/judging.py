"""Decides whether rounding explains the difference between a target's outcome and the oracle's.

The oracle is run again with its roundings perturbed at random. An element may differ by a multiple
of the furthest that those runs move it. If that is as large as the values, nothing has been shown.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from returns.result import Failure

from gpudsl.base import trees
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import C128, F32, F64, is_complex, is_float, is_half, is_inexact
from gpudsl.base.errors import GPUError
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.runtime.interpreter import DeviceInfo

Verdict: TypeAlias = Literal["identical", "rounding", "chaotic", "diverged"]

_MARGIN = 8  # The error allowed, as a multiple of the largest move in the perturbed runs.
# The seed and the gain of each run. A near tie that one rounding flips is flipped in about half of
# them, so 24 miss it once in ten million times. A margin on the result does not carry an error over
# a step, such as a rounding to a half type, so the last runs spend part of it on larger moves.
_RUNS = (*((seed, 1) for seed in range(24)), *((seed, 4) for seed in (0, 3, 24, 25)))
# A result in a half type moves only if a rounding on the way flips, which is rare for any one
# element. This gain makes flips so much more common that their sum is `_MARGIN` times as large.
_HALF_RUNS = tuple((seed, _MARGIN**2) for seed in range(26, 34))
_SIGNIFICANT = 0.01  # An error above this fraction of a result's largest element is significant.
_BLIND = 0.1  # An allowed error of this fraction of a value leaves not one digit of it checked.


class Tolerance(NamedTuple):
    """A tolerance that the user gave, in place of the perturbed runs."""

    rtol: float
    atol: float


class Difference(NamedTuple):
    """The first element that is wrong, or else the one that is furthest off.

    Attributes:
        leaf: Where in the tree of results, as Python would index it.
        count: How many elements of that leaf are like it, of `size`.
    """

    leaf: str
    actual: Any
    expected: Any
    index: tuple[int, ...] | None = None  # type: ignore[assignment]
    allowed: float | None = None
    count: int = 1  # type: ignore[assignment]
    size: int = 1


class Judgement(NamedTuple):
    """A verdict, with the element that it rests on.

    Attributes:
        is_far: Rounding explains the difference, but it is significant.
        is_blind: The error allowed in the leaf of `difference` is as large as its values.
    """

    verdict: Verdict
    difference: Difference | None = None
    is_far: bool = False
    is_blind: bool = False


def leaves_of(outcome: GPUResult[Any]) -> dict[str, Any]:
    """Each leaf of an outcome by its path. A failure is a leaf, as is each container's type."""
    if isinstance(outcome, GPUFailed):
        return {"the outcome": outcome.failure()}
    leaves: dict[str, Any] = {"the outcome": "a value"}
    for path, x in trees.by_path(outcome.unwrap()).items():
        # A container is compared by name, since each run may define its class anew.
        leaf = repr(x) if isinstance(x, trees.Outline) else x
        leaves[f"result{path}"] = leaf.failure() if isinstance(leaf, Failure) else leaf
    return leaves


def is_numeric(x: Any) -> bool:
    """Whether a leaf is compared element by element."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biufc" or is_float(x.dtype)
    return isinstance(x, float | complex) or (isinstance(x, int) and -(2**63) <= x < 2**63)


def _form(x: Any) -> Any:
    """What must be equal before elements are compared: dtype and shape, a type, or a value."""
    if is_numeric(x):
        return f"{np.asarray(x).dtype}{list(np.shape(x))}"
    if isinstance(x, GPUError | DeviceInfo) or inspect.getattr_static(x, "__eq__") is object.__eq__:
        return type(x)
    return x.tolist() if isinstance(x, np.ndarray) else x


def _structural_mismatch(got: dict[str, Any], want: dict[str, Any]) -> Difference | None:
    for path in {**want, **got}:
        a, b = got.get(path, "nothing"), want.get(path, "nothing")
        if not np.all(_form(a) == _form(b)):
            return Difference(path, *(_form(x) if is_numeric(x) else x for x in (a, b)))
    return None


def in_double(x: Array) -> Array:
    """`x` as float64, or as complex128 if it is complex."""
    return cast(x, C128 if is_complex(x.dtype) else F64)


def _same(a: Array, b: Array) -> Array:
    if is_complex(a.dtype):
        return np.asarray(_same(a.real, b.real) & _same(a.imag, b.imag))
    if not is_float(a.dtype):
        return np.asarray(a == b)
    a, b = cast(a, F64), cast(b, F64)
    return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | (a != a) & (b != b))


class _LeafComparison:
    """Two arrays as flat doubles, and the error that is allowed in each element."""

    def __init__(self, path: str, got: Array, want: Array) -> None:
        self.path, self.shape, self.got, self.want = path, got.shape, got.ravel(), want.ravel()
        self.differs, self.exact = ~_same(self.got, self.want), in_double(self.want)
        self.error = np.where(self.differs, abs(in_double(self.got) - self.exact), 0)
        self.allowed, self.explained = np.zeros(got.size), ~self.differs

    def allow(self, tolerance: Tolerance) -> None:
        self.allowed = tolerance.atol + tolerance.rtol * abs(self.exact)
        self.explained |= (self.error <= self.allowed) & np.isfinite(self.error)

    def explain_by(self, perturbed: Array, gain: float) -> None:
        if gain > _MARGIN and not is_half(self.want.dtype):
            return
        perturbed, margin = perturbed.ravel(), max(_MARGIN / gain, 1)
        has_moved = ~_same(perturbed, self.want)
        if is_inexact(perturbed.dtype):
            got, moved = in_double(self.got), in_double(perturbed)
            move = abs(moved - self.exact)
            self.allowed = np.fmax(self.allowed, np.where(np.isfinite(move), margin * move, 0))
            self.explained |= has_moved & (self.error <= self.allowed) & np.isfinite(self.error)
            # Only a NaN explains a NaN in place of a number. An infinity may also be the edge of a
            # domain that the run left. If the oracle is at such a point, any value may be near.
            is_alike = np.where(np.isnan(got), np.isnan(moved), np.isinf(got) & ~np.isfinite(moved))
            is_unbounded = has_moved & self.differs & (is_alike | ~np.isfinite(self.exact))
        else:  # A position or a count: a tie can go to any of many.
            is_unbounded = has_moved
        self.allowed[is_unbounded] = math.inf
        self.explained |= is_unbounded

    def difference(self) -> Difference:
        wrong, differing = np.flatnonzero(~self.explained), np.flatnonzero(self.differs)
        furthest = differing[np.nan_to_num(self.error[differing], nan=math.inf).argmax()]
        k = wrong[0] if len(wrong) else furthest
        index = tuple(map(int, np.unravel_index(k, self.shape)))
        counts = len(wrong) or len(differing), self.got.size
        return Difference(self.path, self.got[k], self.want[k], index, self.allowed[k], *counts)

    def is_far(self) -> bool:
        scale = abs(self.exact).max(where=np.isfinite(self.exact), initial=0)
        return not bool((self.error <= _SIGNIFICANT * scale).all())

    def slack(self) -> float:
        """The median allowed error as a fraction of the value. A difference of NaN has no bound."""
        if not np.isfinite(self.error).all():
            return math.inf
        dtype, sizes = self.want.dtype, abs(self.exact)
        ratios = np.where(self.allowed > 0, self.allowed / sizes, 0)
        if is_inexact(dtype):  # Leaves out what is masked, or has underflowed.
            tiny = np.finfo(dtype if dtype.kind in "fc" else F32).tiny
            ratios = ratios[np.isfinite(sizes) & (np.maximum(sizes, self.allowed) >= tiny)]
        return float(np.quantile(ratios, 0.5, method="higher")) if ratios.size else 0.0

    def is_settled(self) -> bool:
        """Whether further runs would not change what is said of this leaf."""
        return bool(self.explained.all()) and not _SIGNIFICANT < self.slack() < _BLIND


def judge(
    got: GPUResult[Any],
    want: GPUResult[Any],
    perturbed: Callable[[int, float], GPUResult[Any]],
    tolerance: Tolerance | None,
) -> Judgement:
    """Compares two outcomes. `perturbed(seed, gain)` is called only until the verdict is known."""
    ours, theirs = leaves_of(got), leaves_of(want)
    has_halves = any(is_numeric(x) and is_half(np.asarray(x).dtype) for x in ours.values())
    plan = () if tolerance else _RUNS + _HALF_RUNS * has_halves
    runs = ((leaves_of(perturbed(seed, gain)), gain) for seed, gain in plan)
    if mismatch := _structural_mismatch(ours, theirs):
        path = mismatch.leaf
        moves = (not np.all(_form(x.get(path)) == _form(theirs.get(path))) for x, _ in runs)
        if isinstance(mismatch.actual, GPUError):  # Only the same kind of failure explains one.
            moves = (type(x.get(path)) is type(mismatch.actual) for x, _ in runs)
        is_explained = any(moves)
        return Judgement("rounding" if is_explained else "diverged", mismatch, True, is_explained)
    with np.errstate(all="ignore"):
        compared = (
            _LeafComparison(k, np.asarray(x), np.asarray(theirs[k]))
            for k, x in ours.items()
            if is_numeric(x)
        )
        leaves = [leaf for leaf in compared if leaf.differs.any()]
        if tolerance:
            for leaf in leaves:
                leaf.allow(tolerance)
        unsettled = leaves
        while unsettled and (run := next(runs, None)):
            values, gain = run
            for leaf in unsettled:
                if _form(values.get(leaf.path)) == _form(theirs[leaf.path]):
                    leaf.explain_by(np.asarray(values[leaf.path]), gain)
            unsettled = [leaf for leaf in unsettled if not leaf.is_settled()]
        if wrong := [leaf for leaf in leaves if not leaf.explained.all()]:
            return Judgement("diverged", wrong[0].difference())
        if not leaves:
            return Judgement("identical")
        blind = [leaf for leaf in leaves if leaf.slack() >= _BLIND]
        worst = max(blind or leaves, key=_LeafComparison.is_far)
        is_far = any(leaf.is_far() for leaf in leaves)
        return Judgement("rounding", worst.difference(), is_far, bool(blind))
