"""The analysis for float64 legalisation: which float64 steps can be removed with no rounding."""

from collections.abc import Mapping

from gpudsl.base.dtypes import BOOL, C64, C128, F32, F64, DType, real_dtype
from gpudsl.graph.graph import Graph, Step, bodies_of, may_fail
from gpudsl.graph.primitives import (
    Constant,
    Control,
    Input,
    Loop,
    Map,
    Parameter,
    Result,
    Run,
    View,
)

_CAST, _WHERE = Map("cast"), Map("where")
_COMPARISONS = frozenset(map(Map, ("less", "less_equal", "equal", "not_equal")))


def stored(dtype: DType) -> DType:
    """The type that stands for `dtype` on the device."""
    return F32 if dtype == F64 else C64 if dtype == C128 else dtype


def has_float64(step: Step) -> bool:
    """Whether a step gives float64, or has a program or a body that works in it."""
    if isinstance(step.op, Run):
        return F64 in step.op.program.dtypes
    inner = (x for body in bodies_of(step.op) for x in body.steps)
    return real_dtype(step.dtype) == F64 or any(map(has_float64, inner))


class Float64Analysis:
    """Classifies the steps of a graph, or of a body whose inputs in `given` the host computes.

    Attributes:
        host: The scalar steps that the host can compute.
        selections: The views and `where`s that only select among float64 values of the host.
        comparisons: For each comparison with a host scalar, the narrow tensor and that scalar.
        needed: The dtypes in which each step is used. A host step or a selection may have several.
    """

    def __init__(self, graph: Graph, given: Mapping[int, int] | None) -> None:
        self.graph, steps = graph, graph.steps
        self.given, self.is_body = given or {}, given is not None
        self.host: set[int] = set()
        self.selections: set[int] = set()
        self.comparisons: dict[int, tuple[int, int]] = {}
        for position, (op, operands, _, dtype) in enumerate(steps):
            wide = self.wide_operands(position)
            is_wide = dtype == F64 or bool(wide)
            if (
                isinstance(op, Parameter | Constant)
                or (isinstance(op, Input) and op.index in self.given)
                or (
                    isinstance(op, Map)
                    and is_wide
                    and dtype != C128
                    and self.host.issuperset(operands)
                )
            ):
                self.host.add(position)
            elif wide and (op == _WHERE or isinstance(op, View)) and all(map(self.is_exact, wide)):
                self.selections.add(position)
            elif wide and op in _COMPARISONS:
                for x, scalar in (operands, operands[::-1]):
                    if scalar in self.host and steps[x].op == _CAST and not self.is_packed(x):
                        self.comparisons[position] = steps[x].operands[0], scalar
        self.needed: list[dict[DType, None]] = [{} for _ in steps]  # Ordered sets.
        for position in (*graph.outputs, *(k for k, step in enumerate(steps) if may_fail(step.op))):
            self.needed[position][stored(steps[position].dtype)] = None
        for position in reversed(range(len(steps))):
            for dtype in () if position in self.host else self.needed[position]:
                for operand, operand_dtype in self.operands(position, dtype):
                    self.needed[operand][operand_dtype] = None

    def wide_operands(self, position: int) -> list[int]:
        steps = self.graph.steps
        operands, passed = enumerate(steps[position].operands), self.passed_by_host(position)
        return [
            operand for k, operand in operands if steps[operand].dtype == F64 and k not in passed
        ]

    def passed_by_host(self, position: int) -> dict[int, int]:
        """By number, the operands of a loop or a branch that its bodies get from the host."""
        op, operands, _, _ = self.graph.steps[position]
        if not isinstance(op, Control):
            return {}
        first = len(op.body.outputs) if isinstance(op, Loop) else 1
        return {
            k: operand for k, operand in enumerate(operands) if k >= first and operand in self.host
        }

    def is_exact(self, position: int) -> bool:
        """Whether a step can be had in any type, as if cast from its float64 value."""
        return position in self.host or position in self.selections

    def is_exact_cast(self, position: int) -> bool:
        op, operands, _, _ = self.graph.steps[position]
        return op == _CAST and operands[0] in self.selections

    def is_packed(self, position: int) -> bool:
        op, operands, _, dtype = self.graph.steps[position]
        source = self.graph.steps[operands[0]].op if op == _CAST and dtype == F64 else None
        return isinstance(source, Input) and source.packed

    def operands(self, position: int, dtype: DType) -> list[tuple[int, DType]]:
        """The operands from which the device makes a step in `dtype`, each with its type."""
        steps = self.graph.steps
        operands = (
            self.comparisons[position][:1]
            if position in self.comparisons
            else steps[position].operands
        )
        wide = dtype if position in self.selections or self.is_exact_cast(position) else F32
        needs = [(k, wide if steps[k].dtype == F64 else steps[k].dtype) for k in operands]
        for number, operand in self.passed_by_host(position).items():
            needs[number] = operand, BOOL  # No body reads it, so any type will do.
        return needs

    def first_illegal(self) -> int | None:
        """The first step of connected float64 work that would be rounded, with no packed input."""
        steps = self.graph.steps
        leader = list(range(len(steps)))  # Union-find, in which a group's first step leads it.

        def find(position: int) -> int:
            while leader[position] != position:
                leader[position] = leader[leader[position]]
                position = leader[position]
            return position

        rounded = {position for position in self.graph.outputs if steps[position].dtype == F64}
        # What crosses the edge of a body has been allowed outside it.
        allowed = set(rounded) if self.is_body else set()
        for position, step in enumerate(steps):
            is_live_input = isinstance(step.op, Input) and self.graph.use_counts[position]
            if is_live_input and real_dtype(step.dtype) == F64 and position not in self.host:
                if not self.is_body:
                    return position
                allowed.add(position)
            if not self.needed[position] or position in self.host or position in self.comparisons:
                continue
            wide = self.wide_operands(position)
            is_wide = wide or (not isinstance(step.op, Control) and has_float64(step))
            if is_wide and step.op == Map("bitcast"):  # A float32 has other bits.
                return position
            if is_wide and not (position in self.selections or self.is_exact_cast(position)):
                rounded.add(position)
            if isinstance(step.op, Result) and step.dtype == F64:
                wide = list(step.operands)
            for operand in set(wide) - self.host:
                first, second = sorted([find(position), find(operand)])
                leader[second] = first
        allowed.update(filter(self.is_packed, rounded))
        return min(set(map(find, rounded)) - set(map(find, allowed)), default=None)
