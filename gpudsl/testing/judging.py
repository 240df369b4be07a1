"""Decides whether rounding explains the difference between two outcomes."""

import inspect
import math
from collections.abc import Callable, Iterator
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
_MOST_RUNS = 24
_MARGIN = 8  # Over the largest move in those runs.
_LOST = 0.01  # A difference of this share of a result's size is no longer in its last digits.


class Tolerance(NamedTuple):
    """The user's own."""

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
    """`is_far` says that rounding explains a difference which is a real part of the result."""

    verdict: Verdict
    difference: Difference | None = None
    is_far: bool = False


def leaves_of(outcome: GPUResult[Any]) -> dict[str, Any]:
    """Each leaf by its place. A failure is a leaf, as is the type of each container."""
    if isinstance(outcome, GPUFailed):
        return {"the outcome": outcome.failure()}
    leaves, structure = trees.flatten(outcome.unwrap())
    stack: list[list[tuple[str, Any]]] = []
    rest = iter(leaves)
    for entry in structure:
        if entry is None:
            leaf = next(rest)
            stack.append([("", leaf.failure() if isinstance(leaf, Failure) else leaf)])
            continue
        start, labels = (
            len(stack) - entry.length,
            entry.labels or (getattr(entry.kind, "_fields", ()), ()),
        )
        assert isinstance(labels, tuple)
        names = [*(f".{x}" for x in labels[0]), *(f"[{x!r}]" for x in labels[1])]
        names += [f"[{at}]" for at in range(entry.length - len(names))]
        parts = zip(names, stack[start:], strict=True)
        own = [("", _Container(entry.kind.__name__, entry.length))]
        stack[start:] = [own + [(name + path, x) for name, part in parts for path, x in part]]
    return {"the outcome": _Container("success", 1)} | {"result" + k: x for k, x in stack[0]}


class _Container(NamedTuple):
    kind: str
    length: int

    def __repr__(self) -> str:
        return "a value" if self.kind == "success" else f"a {self.kind} of {self.length}"


def is_numeric(x: Any) -> bool:
    """Whether a leaf is compared element by element."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biuf" or is_float(x.dtype)
    return isinstance(x, float) or (isinstance(x, int) and -(2**63) <= x < 2**63)


def _form(x: Any) -> Any:
    """What must be equal before elements are compared."""
    if is_numeric(x):
        return f"{np.asarray(x).dtype}{list(np.shape(x))}"
    if isinstance(x, GPUError | DeviceInfo) or inspect.getattr_static(x, "__eq__") is object.__eq__:
        return type(x)
    return x.tolist() if isinstance(x, np.ndarray) else x


def _misfit(got: dict[str, Any], want: dict[str, Any]) -> Difference | None:
    for place in {**want, **got}:
        a, b = got.get(place, "nothing"), want.get(place, "nothing")
        if not np.all(_form(a) == _form(b)):
            return Difference(place, *(_form(x) if is_numeric(x) else x for x in (a, b)))
    return None


def _same(a: Array, b: Array) -> Array:
    if not is_float(a.dtype):
        return np.asarray(a == b)
    a, b = cast(a, F64), cast(b, F64)
    return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | (a != a) & (b != b))


class _Leaf:
    """The elements that differ, and how far the perturbed runs have moved them."""

    def __init__(self, place: str, got: Array, want: Array) -> None:
        self.place, self.shape, self.at = place, got.shape, np.flatnonzero(~_same(got, want))
        self.got, self.want = got.ravel()[self.at], want.ravel()[self.at]
        self.error = abs(cast(self.got, F64) - cast(self.want, F64))
        self.allowed, self.explained = np.zeros(len(self.at)), np.zeros(len(self.at), bool)
        sizes = abs(cast(want, F64))
        self.size = sizes.max(where=np.isfinite(sizes), initial=0)

    def allow(self, tolerance: Tolerance) -> None:
        self.allowed = tolerance.atol + tolerance.rtol * abs(cast(self.want, F64))
        self.explained = (self.error <= self.allowed) & np.isfinite(self.error)

    def take(self, other: Array) -> None:
        other = other.ravel()[self.at]
        has_moved = ~_same(other, self.want)
        if not is_float(other.dtype):  # A position or a count: a tie can go to any of many.
            self.explained |= has_moved
            return
        move = abs(cast(other, F64) - cast(self.want, F64))
        self.allowed = np.fmax(self.allowed, _MARGIN * move)
        # A run that crosses between numbers and NaN or infinity says nothing of how far.
        crosses = has_moved & ~np.isfinite(move)
        self.explained |= (
            _same(other, self.got) | crosses | has_moved & (self.error <= self.allowed)
        )

    def difference(self) -> Difference:
        wrong = np.flatnonzero(~self.explained)
        k = wrong[0] if len(wrong) else np.nan_to_num(self.error, nan=math.inf).argmax()
        index = tuple(map(int, np.unravel_index(self.at[k], self.shape)))
        counts = len(wrong) or len(self.at), math.prod(self.shape)
        return Difference(self.place, self.got[k], self.want[k], index, self.allowed[k], *counts)

    def is_far(self) -> bool:
        return not bool((self.error <= _LOST * self.size).all())


def judge(
    got: GPUResult[Any],
    want: GPUResult[Any],
    other: Callable[[int], GPUResult[Any]],
    tolerance: Tolerance | None,
) -> Judgement:
    """`other` gives the outcome of a perturbed run. It is called only until all is explained."""
    ours, theirs = leaves_of(got), leaves_of(want)
    runs: Iterator[dict[str, Any]] = (
        leaves_of(other(n)) for n in range(0 if tolerance else _MOST_RUNS)
    )
    if misfit := _misfit(ours, theirs):
        place = misfit.leaf
        moves = (not np.all(_form(x.get(place)) == _form(theirs.get(place))) for x in runs)
        is_failure = isinstance(misfit.actual, GPUError)
        if is_failure:  # Only the same kind of failure explains one.
            moves = (type(x.get(place)) is type(misfit.actual) for x in runs)
        return Judgement("rounding" if any(moves) else "diverged", misfit, is_far=True)
    with np.errstate(all="ignore"):
        every = (
            _Leaf(k, np.asarray(x), np.asarray(theirs[k])) for k, x in ours.items() if is_numeric(x)
        )
        leaves = [each for each in every if len(each.at)]
        for leaf in leaves if tolerance else ():
            leaf.allow(tolerance)  # type: ignore[arg-type]
        while (wrong := [x for x in leaves if not x.explained.all()]) and (run := next(runs, None)):
            for leaf in wrong:
                if _form(run.get(leaf.place)) == _form(theirs[leaf.place]):
                    leaf.take(np.asarray(run[leaf.place]))
        if wrong:
            return Judgement("diverged", wrong[0].difference())
        if not leaves:
            return Judgement("identical")
        worst = max(leaves, key=_Leaf.is_far)
        return Judgement("rounding", worst.difference(), worst.is_far())
