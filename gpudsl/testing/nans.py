"""`trace_nan`: follows one NaN or infinity back from the result, along the data that carried it."""

import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F64, I64, is_complex, is_inexact
from gpudsl.base.errors import GPUError
from gpudsl.base.text import printable, source_at
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.node import line_at
from gpudsl.interpreters.cpu.library import LIBRARY
from gpudsl.testing.cases import Case, launches_of
from gpudsl.testing.judging import in_double, is_numeric, leaves_of
from gpudsl.transforms.ops import rescue

_CHECKPOINT = 64  # A loop's carry is kept once in so many iterations, and the rest recomputed.


class NanSource(NamedTuple):
    """An operation that made a NaN or an infinity, or the data that had one.

    Attributes:
        where: The user's `file:line`.
        index: Of the element.
        operands: What it was made of. Of many terms, those that decide it.
        passes: For each loop around it, the number of the iteration.
    """

    operation: str
    where: str | None
    index: tuple[int, ...]  # type: ignore[assignment]
    value: float
    operands: tuple[float, ...] = ()
    passes: tuple[int, ...] = ()


@dataclass(frozen=True, repr=False)
class NanReport:
    """What `trace_nan` gives. It is true if the result has a NaN or an infinity.

    Attributes:
        leaf: The place in the result that was traced: its first NaN, or else its first infinity.
        sources: What made it, and then, for a NaN that was made of an infinity, what made that.
        failure: Why there is no result, if the program failed.
    """

    leaf: str | None = None
    sources: tuple[NanSource, ...] = ()
    failure: GPUError | None = None

    @property
    def where(self) -> str | None:
        """The line of the operation that made it."""
        return self.sources[0].where if self.sources else None

    @property
    def operation(self) -> str | None:
        """That operation's name."""
        return self.sources[0].operation if self.sources else None

    @property
    def operands(self) -> tuple[float, ...]:
        """What that operation was given."""
        return self.sources[0].operands if self.sources else ()

    def __bool__(self) -> bool:
        return self.leaf is not None

    def __repr__(self) -> str:
        if self.failure:
            return printable(f"the program failed: {type(self.failure).__name__}: {self.failure}")
        if not self:
            return "the result has no NaN and no infinity"
        lines = [f"{self.leaf} is not finite"]
        for name, where, index, value, operands, passes in self.sources:
            what = f"{name}({', '.join(f'{x:.9g}' for x in operands)})" if operands else name
            within = "".join(f", in pass {number}" for number in passes)
            lines.append(f"  {value} comes from {what} at {list(index)}{within}")
            lines += [f"    {where}  {source_at(where)}".rstrip()] if where else []
        return "\n".join(map(printable, lines))


def trace_nan(program: GPU[Any]) -> NanReport:
    """Runs `program` on the oracle, and finds what made the first NaN or infinity of its result.

    One that a `where`, a slice or anything else drops on the way is never blamed.

    Raises:
        InvalidArgument: If `program` is not one.
    """
    if not isinstance(program, GPU):
        raise not_a_program("what trace_nan was given", program)
    outcome, launches = launches_of(program)
    if isinstance(outcome, GPUFailed):
        return NanReport(failure=outcome.failure())
    leaves = {k: np.asarray(x) for k, x in leaves_of(outcome).items() if is_numeric(x)}
    for test, (place, x) in itertools.product((np.isnan, np.isinf), leaves.items()):
        if is_inexact(x.dtype) and (found := np.flatnonzero(test(_reals(x)))).size:
            backtracker = _Backtracker([(x.case, x.work) for x in launches])
            with np.errstate(all="ignore"):
                backtracker.follow(x, int(found[0]))
            return NanReport(f"{place} at {list(_index(x, found[0]))}", tuple(backtracker.sources))
    return NanReport()


def _index(x: Array, position: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, x.shape)))


def _element(x: Array, position: int) -> float:
    return float(_reals(np.asarray(x[_index(x, position)] if x.shape else x)))


def _reals(x: Array) -> Array:
    """`x` as float64. A complex number stands as its magnitude, or as NaN if either part is."""
    return np.where(np.isnan(x), np.nan, abs(in_double(x))) if is_complex(x.dtype) else in_double(x)


def _first_culprit(terms: Array, value: float) -> int | None:
    """The index of the first term that is the same as `value`, or else of the first infinity."""
    terms = cast(terms, F64).ravel()
    tests = [np.isnan(terms)] if math.isnan(value) else [terms == value]
    return next((int(x.argmax()) for x in (*tests, np.isinf(terms)) if x.any()), None)


class _Backtracker:
    """Walks backwards from one element, which is named by a step id and a row-major position."""

    def __init__(self, launches: list[tuple[Case, Frozen]]) -> None:
        self.launches, self.sources, self.iterations = launches, list[NanSource](), list[int]()
        self.zero_wins = False  # Whether the next product is one of the chain rule's.

    def follow(self, x: Array, position: int) -> None:
        """Follows an element of the result `x` back through each launch that led to it."""
        where = None
        while self.launches:
            case, self.work = self.launches.pop()
            outputs = case.graph.outputs if len(case.values) == len(case.graph.steps) else ()
            same = (step_id for step_id in outputs if case.values[step_id].tobytes() == x.tobytes())
            if (step_id := next(same, None)) is not None:
                if (found := self.to_input(case, step_id, position)) is None:
                    return
                step_id, position = found
                x, where = case.values[step_id], line_at(self.work.lines, case.origins[step_id])
        element = _index(x, position), _element(x, position)
        self.sources.append(NanSource("the data given", where, *element))

    def to_input(self, case: Case, step_id: int, position: int) -> tuple[int, int] | None:
        """The `Input` step that an element comes from, or None if its origin is in this graph."""
        found: tuple[int, int] | None = step_id, position
        while found and not isinstance(case.graph.steps[found[0]].op, p.Input):
            found = self.step_back(case, *found)
        return found

    def record(
        self, case: Case, step_id: int, position: int, operands: Any, blamed_id: int | None = None
    ) -> None:
        blamed_id, x = step_id if blamed_id is None else blamed_id, case.values[step_id]
        name = case.graph.steps[blamed_id].name
        where = line_at(self.work.lines, case.origins[blamed_id])
        element = _index(x, position), _element(x, position)
        values, iterations = tuple(map(float, operands)), tuple(self.iterations)
        self.sources.append(NanSource(name, where, *element, values, iterations))

    def step_back(self, case: Case, step_id: int, position: int) -> tuple[int, int] | None:
        """The operand's element that is to blame, if any. Records a step that made the value."""
        step, value = case.graph.steps[step_id], _element(case.values[step_id], position)
        if isinstance(step.op, p.Result):
            (parent,) = step.operands
            owner = case.graph.steps[parent]
            is_rescue = owner.name == f"kernel {rescue.NAME}"
            if is_rescue and str(_element(case.values[owner.operands[0]], position)) == str(value):
                self.zero_wins = True
                return owner.operands[0], position
            if isinstance(case.graph.steps[parent].op, p.Run):
                return self.through_kernel(case, step_id, position)
            if owner.name not in LIBRARY:
                return self.through_bodies(case, parent, step.op.index, position)
        if isinstance(step.op, p.Call) and step.op.name not in ("matmul", "softmax", *LIBRARY):
            return self.through_bodies(case, step_id, 0, position)
        terms = [
            (x, places, np.atleast_1d(case.values[x]).flat[places])
            for x, places in self.terms(case, step_id, position)
        ]
        flat = np.concatenate([np.empty(0), *(_reals(x) for _, _, x in terms)])
        worst = _first_culprit(flat, value)
        if worst is None or math.isnan(value) != math.isnan(flat[worst]):
            extremes = flat if len(flat) <= 3 else (np.nanmin(flat), np.nanmax(flat))
            blamed = step.operands[0] if isinstance(step.op, p.Result) else None
            self.record(case, step_id, position, extremes, blamed)
        if worst is None:
            return None
        ends = list(itertools.accumulate(len(places) for _, places, _ in terms))
        operand, places, _ = terms[which := bisect.bisect(ends, worst)]
        return operand, int(places[worst - ends[which]])

    def terms(self, case: Case, step_id: int, position: int) -> list[tuple[int, Array]]:
        """The positions in each operand that an element is made of."""
        op, operands, shape, _ = step = case.graph.steps[step_id]
        if isinstance(op, p.Result):
            op, operands, _, _ = case.graph.steps[operands[0]]
        xs, index = [case.values[k] for k in operands], _index(case.values[step_id], position)

        def region(number: int, *parts: int | slice) -> tuple[int, Array]:
            sizes = zip(parts, xs[number].shape, strict=True)
            axes = np.ix_(*(np.atleast_1d(np.arange(size)[part]) for part, size in sizes))
            return operands[number], np.ravel(np.ravel_multi_index(axes, xs[number].shape))

        full = slice(None)
        match op:
            case p.Map(name):
                self.zero_wins = False
                chosen = (
                    [1 if _element(xs[0], position) else 2] if name == "where" else range(len(xs))
                )
                return [(operands[k], np.array([position if xs[k].shape else 0])) for k in chosen]
            case p.Reduce(_, axes):
                return [region(0, *(full if k in axes else n for k, n in enumerate(index)))]
            case p.Scan(_, axis):
                return [region(0, *(slice(n + 1) if k == axis else n for k, n in enumerate(index)))]
            case p.Call("matmul"):
                factors = [region(0, *index[:-1], full), region(1, *index[:-2], full, index[-1])]
                left, right = (case.values[x].flat[places] != 0 for x, places in factors)
                counts, self.zero_wins = (left & right) | (not self.zero_wins), False
                return [(x, places[counts]) for x, places in factors]
            case p.Call("softmax"):
                return [region(0, *index[:-1], full)]
            case p.Call(name):  # Of the library: a transform of a row, or a function of matrices.
                own = (full,) * (1 if name.endswith("fft") else 2)
                return [region(k, *index[: x.ndim - len(own)], *own) for k, x in enumerate(xs)]
            case p.Scatter(combine) if combine != "set":
                rows = np.flatnonzero(xs[1] == index[0])
                return [region(0, *index), (operands[2], rows * shape[1] + index[1])]
        # All else only moves data, so it can be run on the positions themselves.
        moved = [k for k, x in enumerate(xs) if is_inexact(x.dtype)]
        starts = [0, *itertools.accumulate(xs[k].size for k in moved)]
        for k, start in zip(moved, starts, strict=False):
            xs[k] = np.arange(start, start + xs[k].size).reshape(xs[k].shape)
        if not moved:
            return []
        tag = int(case.value_of(step._replace(dtype=I64), xs)[index])
        which = bisect.bisect(starts, tag) - 1
        return [(operands[moved[which]], np.array([tag - starts[which]]))]

    def through_kernel(self, case: Case, step_id: int, position: int) -> tuple[int, int] | None:
        """Blames a `@kernel`'s operation or operand if replacing it by 1 changes the result."""
        result, (parent,) = case.graph.steps[step_id].op, case.graph.steps[step_id].operands
        step, value = case.graph.steps[parent], _element(case.values[step_id], position)
        assert isinstance(result, p.Result)
        assert isinstance(step.op, p.Run)
        xs = [case.values[x] for x in step.operands]
        count = len(step.op.program.functions[0].parameters)
        arguments = [np.asarray(x[_index(x, position)] if x.shape else x) for x in xs[:count]]
        arguments += xs[count:]

        culprits: list[tuple[str, list[float]]] = []

        def replace_by_one(op: Any, operands: list[Array], x: Array, _: object) -> Array:
            numbers = [float(operand[0]) for operand in operands]
            if str(float(x[0])) != str(value) or str(value) in map(str, numbers):
                return x
            culprits.append((op.name, numbers))
            return np.ones_like(x)

        def changes(given: list[Array], **options: Any) -> bool:
            try:
                found = case.value_of(step._replace(shape=()), given, **options)[result.index]
            except GPUError:
                return False
            return str(float(found)) != str(value)

        def without(number: int, places: Array) -> bool:
            (cleaned := arguments[number].copy()).flat[places] = 1
            return changes([*arguments[:number], cleaned, *arguments[number + 1 :]])

        if changes(arguments, adjust=replace_by_one):
            self.record(case, step_id, position, culprits[0][1], parent)
            self.sources[-1] = self.sources[-1]._replace(operation=f"{step.name}: {culprits[0][0]}")
            return None
        for k, x in enumerate(arguments):
            bad = np.flatnonzero(~np.isfinite(cast(x, F64)))
            if len(bad) and without(k, bad):
                n = bisect.bisect_left(
                    range(len(bad)), True, key=lambda n: without(k, bad[: n + 1])
                )
                return step.operands[k], position if k < count and xs[k].shape else int(bad[n])
        self.record(case, step_id, position, arguments[:count], parent)
        return None

    def through_bodies(
        self, case: Case, step_id: int, number: int, position: int
    ) -> tuple[int, int] | None:
        """Goes back through each iteration, recomputing it from the checkpoint before it."""
        op, operands, _, _ = case.graph.steps[step_id]
        checkpoints, count = [], 0
        for count, body in enumerate(case.iterations(step_id), 1):
            if count % _CHECKPOINT == 1:
                checkpoints.append(Case(body.graph, body.inputs, (), body.origins))
        is_loop = isinstance(op, p.Loop)
        while checkpoints:
            bodies = [checkpoints.pop()]
            first = len(checkpoints) * _CHECKPOINT
            while first + len(bodies) < min(count, first + _CHECKPOINT):
                carried = [bodies[-1].values[x] for x in bodies[-1].graph.outputs]
                del bodies[-1].values
                bodies.append(case.body(step_id, 0, [*carried, *bodies[-1].inputs[len(carried) :]]))
            while bodies:
                body = bodies.pop()
                self.iterations += [first + len(bodies)] * is_loop
                if (found := self.to_input(body, body.graph.outputs[number], position)) is None:
                    return None
                del self.iterations[len(self.iterations) - is_loop :]
                number, position = body.graph.steps[found[0]].op.index, found[1]  # type: ignore[union-attr]
                if number >= len(body.graph.outputs):
                    return operands[number], position
        return operands[number], position
