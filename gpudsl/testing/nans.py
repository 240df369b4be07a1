"""`trace_nan`: follows one NaN or infinity back from the result, along the data that carried it."""

import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F64, I64, is_float
from gpudsl.base.errors import GPUError
from gpudsl.base.text import printable, source_at
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.node import line_at
from gpudsl.testing.cases import Case, launches_of
from gpudsl.testing.judging import is_numeric, leaves_of

_CHECKPOINT = 64  # Passes of a loop between the carries that are kept.


class NanSource(NamedTuple):
    """An operation that made a NaN or an infinity, or the data that had one.

    Attributes:
        where: The user's `file:line`.
        index: Of the element.
        operands: What it was made of. Of many terms, those that decide it.
        passes: For each loop around it, the number of the pass.
    """

    operation: str
    where: str | None
    index: tuple[int, ...]  # type: ignore[assignment]
    value: float
    operands: tuple[float, ...] = ()
    passes: tuple[int, ...] = ()


@dataclass(frozen=True, repr=False)
class NanReport:
    """It is true if the result has a NaN or an infinity.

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
        if is_float(x.dtype) and (found := np.flatnonzero(test(cast(x, F64)))).size:
            tracer = _Tracer(launches)
            with np.errstate(all="ignore"):
                tracer.follow(x, int(found[0]))
            return NanReport(f"{place} at {list(_index(x, found[0]))}", tuple(tracer.sources))
    return NanReport()


def _index(x: Array, position: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, x.shape)))


def _at(x: Array, position: int) -> float:
    return float(x[_index(x, position)] if x.shape else x)


def _worst(terms: Array, value: float) -> int | None:
    """The first NaN among `terms`, if `value` is one, and else the first infinity."""
    terms = cast(terms, F64).ravel()
    tests = [np.isnan(terms)] if math.isnan(value) else [terms == value]
    return next((int(x.argmax()) for x in (*tests, np.isinf(terms)) if x.any()), None)


class _Tracer:
    """An element is a step, or an input, and a row-major position."""

    def __init__(self, launches: list[tuple[Case, Frozen]]) -> None:
        self.launches, self.sources, self.passes = launches, list[NanSource](), list[int]()

    def follow(self, x: Array, position: int) -> None:
        """From host data, through each launch that made it."""
        where = None
        while self.launches:
            case, self.work = self.launches.pop()
            outputs = case.graph.outputs if len(case.values) == len(case.graph.steps) else ()
            same = (at for at in outputs if case.values[at].tobytes() == x.tobytes())
            if (at := next(same, None)) is not None:
                if (found := self.within(case, at, position)) is None:
                    return
                at, position = found
                x, where = case.values[at], line_at(self.work.lines, case.origins[at])
        self.sources.append(
            NanSource("the data given", where, _index(x, position), _at(x, position))
        )

    def within(self, case: Case, at: int, position: int) -> tuple[int, int] | None:
        """The `Input` step that an element comes from, or None once its origin is noted."""
        found: tuple[int, int] | None = at, position
        while found and not isinstance(case.graph.steps[found[0]].op, p.Input):
            found = self.back(case, *found)
        return found

    def note(
        self, case: Case, at: int, position: int, operands: Any, named: int | None = None
    ) -> None:
        named, x = at if named is None else named, case.values[at]
        name, where = case.graph.steps[named].name, line_at(self.work.lines, case.origins[named])
        made = (
            _index(x, position),
            _at(x, position),
            tuple(map(float, operands)),
            tuple(self.passes),
        )
        self.sources.append(NanSource(name, where, *made))

    def back(self, case: Case, at: int, position: int) -> tuple[int, int] | None:
        step, value = case.graph.steps[at], _at(case.values[at], position)
        if isinstance(step.op, p.Result):
            (whole,) = step.operands
            if isinstance(case.graph.steps[whole].op, p.Run):
                return self.through_kernel(case, at, position)
            return self.through_bodies(case, whole, step.op.index, position)
        terms = [
            (x, places, np.atleast_1d(case.values[x]).flat[places])
            for x, places in self.terms(case, at, position)
        ]
        every = np.concatenate([np.empty(0), *(cast(x, F64) for _, _, x in terms)])
        worst = _worst(every, value)
        if worst is None or math.isnan(value) != math.isnan(every[worst]):
            extremes = every if len(every) <= 3 else (np.nanmin(every), np.nanmax(every))
            self.note(case, at, position, extremes)
        if worst is None:
            return None
        ends = list(itertools.accumulate(len(places) for _, places, _ in terms))
        operand, places, _ = terms[which := bisect.bisect(ends, worst)]
        return operand, int(places[worst - ends[which]])

    def terms(self, case: Case, at: int, position: int) -> list[tuple[int, Array]]:
        """The positions in each operand that an element is made of."""
        op, operands, shape, _ = step = case.graph.steps[at]
        xs, index = [case.values[each] for each in operands], _index(case.values[at], position)

        def of(number: int, *parts: int | slice) -> tuple[int, Array]:
            sizes = zip(parts, xs[number].shape, strict=True)
            axes = np.ix_(*(np.atleast_1d(np.arange(size)[part]) for part, size in sizes))
            return operands[number], np.ravel(np.ravel_multi_index(axes, xs[number].shape))

        every = slice(None)
        match op:
            case p.Map(name):
                chosen = [1 if _at(xs[0], position) else 2] if name == "where" else range(len(xs))
                return [(operands[k], np.array([position if xs[k].shape else 0])) for k in chosen]
            case p.Reduce(_, axes):
                return [of(0, *(every if k in axes else n for k, n in enumerate(index)))]
            case p.Scan(_, axis):
                return [of(0, *(slice(n + 1) if k == axis else n for k, n in enumerate(index)))]
            case p.Call("matmul"):
                return [of(0, *index[:-1], every), of(1, *index[:-2], every, index[-1])]
            case p.Call():
                return [of(0, *index[:-1], every)]
            case p.Scatter(combine) if combine != "set":
                rows = np.flatnonzero(xs[1] == index[0])
                return [of(0, *index), (operands[2], rows * shape[1] + index[1])]
        # All else only moves data, so it can be run on the positions themselves.
        moved = [k for k, x in enumerate(xs) if is_float(x.dtype)]
        starts = [0, *itertools.accumulate(xs[k].size for k in moved)]
        for k, start in zip(moved, starts, strict=False):
            xs[k] = np.arange(start, start + xs[k].size).reshape(xs[k].shape)
        if not moved:
            return []
        tag = int(case.value_of(step._replace(dtype=I64), xs)[index])
        which = bisect.bisect(starts, tag) - 1
        return [(operands[moved[which]], np.array([tag - starts[which]]))]

    def through_kernel(self, case: Case, at: int, position: int) -> tuple[int, int] | None:
        """What is to blame is what changes the result if it is made 1."""
        result, (whole,) = case.graph.steps[at].op, case.graph.steps[at].operands
        step, value = case.graph.steps[whole], _at(case.values[at], position)
        assert isinstance(result, p.Result)
        assert isinstance(step.op, p.Run)
        xs = [case.values[x] for x in step.operands]
        count = len(step.op.program.functions[0].parameters)
        own = [np.asarray(x[_index(x, position)] if x.shape else x) for x in xs[:count]]
        own += xs[count:]

        made: list[tuple[str, list[float]]] = []

        def mended(op: Any, operands: list[Array], x: Array, _: object) -> Array:
            numbers = [float(each[0]) for each in operands]
            if str(float(x[0])) != str(value) or str(value) in map(str, numbers):
                return x
            made.append((op.name, numbers))
            return np.ones_like(x)

        def changes(given: list[Array], **manner: Any) -> bool:
            try:
                found = case.value_of(step._replace(shape=()), given, **manner)[result.index]
            except GPUError:
                return False
            return str(float(found)) != str(value)

        def without(number: int, places: Array) -> bool:
            (cleaned := own[number].copy()).flat[places] = 1
            return changes([*own[:number], cleaned, *own[number + 1 :]])

        if changes(own, adjust=mended):
            self.note(case, at, position, made[0][1], whole)
            self.sources[-1] = self.sources[-1]._replace(operation=f"{step.name}: {made[0][0]}")
            return None
        for k, x in enumerate(own):
            bad = np.flatnonzero(~np.isfinite(cast(x, F64)))
            if len(bad) and without(k, bad):
                n = bisect.bisect_left(
                    range(len(bad)), True, key=lambda n: without(k, bad[: n + 1])
                )
                return step.operands[k], position if k < count and xs[k].shape else int(bad[n])
        self.note(case, at, position, own[:count], whole)
        return None

    def through_bodies(
        self, case: Case, at: int, number: int, position: int
    ) -> tuple[int, int] | None:
        """Back through each pass, which is made again from the last checkpoint."""
        op, operands, _, _ = case.graph.steps[at]
        kept, count = [], 0
        for count, body in enumerate(case.passes(at), 1):
            kept += [Case(body.graph, body.inputs, (), body.origins)] * (count % _CHECKPOINT == 1)
        is_loop = isinstance(op, p.Loop)
        while kept:
            bodies = [kept.pop()]
            first = len(kept) * _CHECKPOINT
            while first + len(bodies) < min(count, first + _CHECKPOINT):
                carried = [bodies[-1].values[x] for x in bodies[-1].graph.outputs]
                del bodies[-1].values
                bodies.append(case.within(at, 0, [*carried, *bodies[-1].inputs[len(carried) :]]))
            while bodies:
                body = bodies.pop()
                self.passes += [first + len(bodies)] * is_loop
                if (found := self.within(body, body.graph.outputs[number], position)) is None:
                    return None
                del self.passes[len(self.passes) - is_loop :]
                number, position = body.graph.steps[found[0]].op.index, found[1]  # type: ignore[union-attr]
                if number >= len(body.graph.outputs):
                    return operands[number], position
        return operands[number], position
