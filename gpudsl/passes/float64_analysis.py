"""Finds the float64 work of a graph, and which of it a device with no such type can be spared."""

from collections.abc import Mapping

from gpudsl.base.dtypes import BOOL, F32, F64, DType
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import (
    Call,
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
    return F32 if dtype == F64 else dtype


def has_float64(step: Step) -> bool:
    """Whether a step gives float64, or is a call that works in it."""
    if isinstance(step.op, Run):
        return F64 in step.op.program.dtypes
    inner = step.op.body.steps if isinstance(step.op, Call) else ()
    return step.dtype == F64 or any(map(has_float64, inner))


class Survey:
    """Sorts the steps of a graph into the kinds that `narrowing` lists.

    For the body of a loop or a branch, `given` has the inputs that the host works out.

    Attributes:
        host: The steps that the host can work out.
        picks: Those that only pick among float64 values of the host.
        bounded: For a comparison with a host scalar, the narrow tensor and that scalar.
        wanted: The types in which each step is needed. A host step or a pick may have several.
    """

    def __init__(self, graph: Graph, given: Mapping[int, int] | None) -> None:
        self.graph, steps = graph, graph.steps
        self.given, self.is_body = given or {}, given is not None
        self.host: set[int] = set()
        self.picks: set[int] = set()
        self.bounded: dict[int, tuple[int, int]] = {}
        for at, (op, operands, _, dtype) in enumerate(steps):
            wide = self.wide_operands(at)
            is_wide = dtype == F64 or bool(wide)
            if (
                isinstance(op, Parameter | Constant)
                or (isinstance(op, Input) and op.index in self.given)
                or (isinstance(op, Map) and is_wide and self.host.issuperset(operands))
            ):
                self.host.add(at)
            elif wide and (op == _WHERE or isinstance(op, View)) and all(map(self.exact, wide)):
                self.picks.add(at)
            elif wide and op in _COMPARISONS:
                for x, scalar in (operands, operands[::-1]):
                    if scalar in self.host and steps[x].op == _CAST and not self.is_packed(x):
                        self.bounded[at] = steps[x].operands[0], scalar
        self.wanted: list[dict[DType, None]] = [{} for _ in steps]  # Sets that keep their order.
        for at in graph.outputs:
            self.wanted[at][stored(steps[at].dtype)] = None
        for at in reversed(range(len(steps))):
            for dtype in () if at in self.host else self.wanted[at]:
                for operand, needed in self.needs(at, dtype):
                    self.wanted[operand][needed] = None

    def wide_operands(self, at: int) -> list[int]:
        steps = self.graph.steps
        operands, passed = enumerate(steps[at].operands), self.passed(at)
        return [each for k, each in operands if steps[each].dtype == F64 and k not in passed]

    def passed(self, at: int) -> dict[int, int]:
        """By number, the operands of a loop or a branch that its bodies get from the host."""
        op, operands, _, _ = self.graph.steps[at]
        if not isinstance(op, Control):
            return {}
        first = len(op.body.outputs) if isinstance(op, Loop) else 1
        return {k: each for k, each in enumerate(operands) if k >= first and each in self.host}

    def exact(self, at: int) -> bool:
        """Whether a step can be had in any type, as if cast from its float64 value."""
        return at in self.host or at in self.picks

    def is_exact_cast(self, at: int) -> bool:
        op, operands, _, _ = self.graph.steps[at]
        return op == _CAST and operands[0] in self.picks

    def is_packed(self, at: int) -> bool:
        op, operands, _, dtype = self.graph.steps[at]
        source = self.graph.steps[operands[0]].op if op == _CAST and dtype == F64 else None
        return isinstance(source, Input) and source.packed

    def needs(self, at: int, dtype: DType) -> list[tuple[int, DType]]:
        """The operands from which the device makes a step in `dtype`, each with its type."""
        steps = self.graph.steps
        operands = self.bounded[at][:1] if at in self.bounded else steps[at].operands
        wide = dtype if at in self.picks or self.is_exact_cast(at) else F32
        needs = [(k, wide if steps[k].dtype == F64 else steps[k].dtype) for k in operands]
        for number, each in self.passed(at).items():  # No body reads it, so any type will do.
            needs[number] = each, BOOL
        return needs

    def first_unpacked(self) -> int | None:
        """The first step of any float64 work that would be rounded and has no packed input."""
        steps = self.graph.steps
        leader = list(range(len(steps)))  # Union-find, in which a group's first step leads it.

        def find(at: int) -> int:
            while leader[at] != at:
                leader[at] = leader[leader[at]]
                at = leader[at]
            return at

        rounded = {at for at in self.graph.outputs if steps[at].dtype == F64}
        # What crosses the edge of a body has been allowed outside it.
        allowed = set(rounded) if self.is_body else set()
        for at, step in enumerate(steps):
            if isinstance(step.op, Input) and step.dtype == F64 and at not in self.host:
                if not self.is_body:
                    return at
                allowed.add(at)
            if not self.wanted[at] or at in self.host or at in self.bounded:
                continue
            wide = self.wide_operands(at)
            if (wide or has_float64(step)) and not (at in self.picks or self.is_exact_cast(at)):
                rounded.add(at)
            if isinstance(step.op, Result) and step.dtype == F64:
                wide = list(step.operands)
            for each in set(wide) - self.host:
                first, second = sorted([find(at), find(each)])
                leader[second] = first
        allowed.update(filter(self.is_packed, rounded))
        return min(set(map(find, rounded)) - set(map(find, allowed)), default=None)
