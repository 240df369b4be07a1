"""Decides whether rounding explains the difference between a target's outcome and the oracle's.

The oracle is run again with its roundings perturbed at random. An element may differ by a multiple
of the furthest that those runs move it.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from returns.result import Failure

from gpudsl.base import trees
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F64, is_float
from gpudsl.base.errors import GPUError
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.runtime.interpreter import DeviceInfo

Verdict: TypeAlias = Literal["identical", "rounding", "chaotic", "diverged"]

# A near tie that one rounding flips is flipped in about half of the perturbed runs, so all of this
# many miss it once in ten million times.
_MAX_RUNS = 24
_MARGIN = 8  # The error allowed, as a multiple of the largest move in those runs.
_SIGNIFICANT = 0.01  # An error above this fraction of a result's largest element is significant.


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
    """A verdict. `is_far` marks a difference that rounding explains, but that is significant."""

    verdict: Verdict
    difference: Difference | None = None
    is_far: bool = False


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
        return x.dtype.kind in "biuf" or is_float(x.dtype)
    return isinstance(x, float) or (isinstance(x, int) and -(2**63) <= x < 2**63)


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


def _same(a: Array, b: Array) -> Array:
    if not is_float(a.dtype):
        return np.asarray(a == b)
    a, b = cast(a, F64), cast(b, F64)
    return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | (a != a) & (b != b))


class _LeafComparison:
    """The elements of one array that differ, and how far the perturbed runs have moved them."""

    def __init__(self, path: str, got: Array, want: Array) -> None:
        self.path, self.shape, self.positions = path, got.shape, np.flatnonzero(~_same(got, want))
        self.got, self.want = got.ravel()[self.positions], want.ravel()[self.positions]
        self.error = abs(cast(self.got, F64) - cast(self.want, F64))
        self.allowed = np.zeros(len(self.positions))
        self.explained = np.zeros(len(self.positions), bool)
        sizes = abs(cast(want, F64))
        self.scale = sizes.max(where=np.isfinite(sizes), initial=0)

    def allow(self, tolerance: Tolerance) -> None:
        self.allowed = tolerance.atol + tolerance.rtol * abs(cast(self.want, F64))
        self.explained = (self.error <= self.allowed) & np.isfinite(self.error)

    def explain_by(self, perturbed: Array) -> None:
        perturbed = perturbed.ravel()[self.positions]
        has_moved = ~_same(perturbed, self.want)
        if not is_float(perturbed.dtype):  # A position or a count: a tie can go to any of many.
            self.explained |= has_moved
            return
        move = abs(cast(perturbed, F64) - cast(self.want, F64))
        self.allowed = np.fmax(self.allowed, _MARGIN * move)
        # A run that crosses between numbers and NaN or infinity says nothing of how far.
        crosses = has_moved & ~np.isfinite(move)
        self.explained |= (
            _same(perturbed, self.got) | crosses | has_moved & (self.error <= self.allowed)
        )

    def difference(self) -> Difference:
        wrong = np.flatnonzero(~self.explained)
        k = wrong[0] if len(wrong) else np.nan_to_num(self.error, nan=math.inf).argmax()
        index = tuple(map(int, np.unravel_index(self.positions[k], self.shape)))
        counts = len(wrong) or len(self.positions), math.prod(self.shape)
        return Difference(self.path, self.got[k], self.want[k], index, self.allowed[k], *counts)

    def is_far(self) -> bool:
        return not bool((self.error <= _SIGNIFICANT * self.scale).all())


def judge(
    got: GPUResult[Any],
    want: GPUResult[Any],
    perturbed: Callable[[int], GPUResult[Any]],
    tolerance: Tolerance | None,
) -> Judgement:
    """Compares two outcomes. `perturbed(seed)` is called only until all is explained."""
    ours, theirs = leaves_of(got), leaves_of(want)
    runs = (leaves_of(perturbed(seed)) for seed in range(0 if tolerance else _MAX_RUNS))
    if mismatch := _structural_mismatch(ours, theirs):
        path = mismatch.leaf
        moves = (not np.all(_form(x.get(path)) == _form(theirs.get(path))) for x in runs)
        if isinstance(mismatch.actual, GPUError):  # Only the same kind of failure explains one.
            moves = (type(x.get(path)) is type(mismatch.actual) for x in runs)
        return Judgement("rounding" if any(moves) else "diverged", mismatch, is_far=True)
    with np.errstate(all="ignore"):
        compared = (
            _LeafComparison(k, np.asarray(x), np.asarray(theirs[k]))
            for k, x in ours.items()
            if is_numeric(x)
        )
        leaves = [leaf for leaf in compared if len(leaf.positions)]
        if tolerance:
            for leaf in leaves:
                leaf.allow(tolerance)
        while (wrong := [x for x in leaves if not x.explained.all()]) and (run := next(runs, None)):
            for leaf in wrong:
                if _form(run.get(leaf.path)) == _form(theirs[leaf.path]):
                    leaf.explain_by(np.asarray(run[leaf.path]))
        if wrong:
            return Judgement("diverged", wrong[0].difference())
        if not leaves:
            return Judgement("identical")
        worst = max(leaves, key=_LeafComparison.is_far)
        return Judgement("rounding", worst.difference(), worst.is_far())
