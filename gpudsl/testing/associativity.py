"""Finds a `reduce` or a `scan` whose function is not associative on the program's own data.

Both are traced to a tree of applications of the function, which the oracle runs as any target does,
so the two agree on a wrong answer. Wherever the tree has `f(f(a, b), c)` or `f(a, f(b, c))`, this
computes both groupings, and asks whether rounding explains their difference.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import accumulator, is_half, is_inexact
from gpudsl.base.errors import GPUError
from gpudsl.effects.results import GPUResult, GPUSuccess
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Path
from gpudsl.graph.scalar_ir import Program
from gpudsl.interpreters.cpu import programs
from gpudsl.interpreters.cpu.perturbed import Perturbed
from gpudsl.interpreters.cpu.scalars import Settings
from gpudsl.testing.cases import Case
from gpudsl.testing.judging import Tolerance, in_double, judge

_ITERATIONS = 8  # How many of a loop's first iterations are searched.
# A half type's perturbations are whole units, already above its rounding errors. With the judge's
# full margin on top, bfloat16 would be allowed a third of each value.
_HALF_DISCOUNT = 6
_Element: TypeAlias = Sequence[Array]  # A vector for each member of the function's tuples.


class Counterexample(NamedTuple):
    """Operands `a, b, c` of the step at `path`, with `f(f(a, b), c)` and `f(a, f(b, c))`."""

    path: Path
    combinator: str
    operands: tuple[Any, Any, Any]
    left: Any
    right: Any


def counterexamples(case: Case, tolerance: Tolerance | None) -> Iterator[Counterexample]:
    """One for each function of a `reduce` or a `scan` in `case` that is not associative."""
    if not any(_combinator(step.op) for _, step, _ in case.graph.nested()):
        return
    uses = defaultdict(list)
    for step_id, step in enumerate(case.graph.steps[: len(case.values)]):
        if isinstance(step.op, p.Run) and _combinator(step.op):
            program = step.op.program
            tables = step.operands[len(program.functions[0].parameters) :]
            for triple in _triples(case.graph, step_id):
                uses[program, tables].append((step_id, triple))
    for (program, tables), found in uses.items():
        columns = [[_flat(case, k, step_id) for k in triple] for step_id, triple in found]
        operands = [np.concatenate(parts) for parts in zip(*columns, strict=True)]
        regrouping = _Regrouping(program, operands, [case.values[k] for k in tables])
        if (position := regrouping.first_difference(tolerance)) is not None:
            ends = np.cumsum([len(column[0]) for column in columns])
            step_id, _ = found[np.searchsorted(ends, position, "right")]
            yield regrouping.counterexample(position, case.origins[step_id])
    for body in case.first_iterations(_ITERATIONS):
        yield from counterexamples(body, tolerance)


def _combinator(op: object) -> str | None:
    return op.program.combinator if isinstance(op, p.Run) else None


def _flat(case: Case, operand: int, user: int) -> Array:
    return np.broadcast_to(case.values[operand], case.graph.steps[user].shape).ravel()


def _triples(graph: Graph, step_id: int) -> Iterator[tuple[int, ...]]:
    """The steps of `a, b, c`, if this application of `f` takes the result of another."""
    op, operands, _, _ = graph.steps[step_id]
    assert isinstance(op, p.Run)
    width = len(op.program.functions[0].results)

    def inner(side: Sequence[int]) -> tuple[int, ...]:
        step = graph.steps[side[0]]
        while step.op == p.Map("cast"):
            step = graph.steps[step.operands[0]]
        owner = graph.steps[step.operands[0]] if isinstance(step.op, p.Result) else step
        is_same = owner.op == op and owner.operands[2 * width :] == operands[2 * width :]
        return owner.operands[: 2 * width] if is_same else ()

    left, right = operands[:width], operands[width : 2 * width]
    if pair := inner(left):
        yield (*pair, *right)
    if pair := inner(right):
        yield (*left, *pair)


class _Regrouping:
    """`f(f(a, b), c)` and `f(a, f(b, c))` for many triples, whose members are in `operands`."""

    def __init__(self, program: Program, operands: list[Array], tables: list[Array]) -> None:
        self.program, self.tables, width = program, tables, len(operands) // 3
        self.triple = [operands[k * width : (k + 1) * width] for k in range(3)]

    def groupings(self, settings: Settings) -> tuple[_Element, _Element]:
        def f(x: _Element, y: _Element) -> _Element:
            pairs = zip((*x, *y), self.program.functions[0].parameters, strict=True)
            operands = [cast(value, parameter.dtype) for value, parameter in pairs]
            return programs.run(self.program, operands + self.tables, x[0].shape, settings)

        a, b, c = self.triple
        with np.errstate(all="ignore"):
            return f(f(a, b), c), f(a, f(b, c))

    def first_difference(self, tolerance: Tolerance | None) -> int | None:
        """The position of a triple whose groupings differ by more than their rounding."""
        try:
            left, right = self.groupings(Settings())
        except GPUError:  # The other grouping is outside the function's domain.
            return None
        right = list(map(_comparable, left, right))

        def perturbed(seed: int, gain: float) -> GPUResult[Any]:
            oracle = Perturbed(seed, gain, (), regrouped=True)
            try:
                moved = self.groupings(oracle._settings())
            except GPUError:
                return _widened(left)
            return GPUSuccess(list(map(_with_both_moves, left, right, *moved)))

        verdict, difference, _, _ = judge(_widened(right), _widened(left), perturbed, tolerance)
        is_found = verdict == "diverged" and difference and difference.index
        return is_found[0] if is_found else None

    def counterexample(self, position: int, path: Path) -> Counterexample:
        def item(element: _Element) -> Any:
            members = tuple(x[position] for x in element)
            return members if len(members) > 1 else members[0]

        a, b, c, left, right = map(item, (*self.triple, *self.groupings(Settings())))
        return Counterexample(path, self.program.combinator or "", (a, b, c), left, right)


def _widened(element: _Element) -> GPUResult[Any]:
    return GPUSuccess([cast(x, accumulator(x.dtype)) for x in element])


def _comparable(left: Array, right: Array) -> Array:
    """`right`, less the differences that any regrouping may make: overflow, and a zero's sign."""
    return np.where(np.isfinite(left) & np.isfinite(right) & (left != right), right, left)


def _with_both_moves(left: Array, right: Array, moved_left: Array, moved_right: Array) -> Array:
    """`left`, moved as far as both groupings were: only one of them may have rounded."""
    if not is_inexact(left.dtype):
        return np.where(moved_right != right, right, moved_left)
    x, y, moved_x, moved_y = (in_double(each) for each in (left, right, moved_left, moved_right))
    move = (abs(moved_x - x) + abs(moved_y - y)) / (_HALF_DISCOUNT if is_half(left.dtype) else 1)
    return cast(x + move, accumulator(left.dtype))
