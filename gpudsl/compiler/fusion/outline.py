"""Outlines a finished fusion group: makes it a kernel of its own, and the launch that calls it."""

import math
from dataclasses import replace

from gpudsl.base.dtypes import BOOL, I32, I64, DType, extremes, is_float, is_half, is_integer
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.group import Definition, Element, FusionGroup, Synthetic
from gpudsl.compiler.fusion.indices import BUFFER, offset_of
from gpudsl.compiler.fusion.launches import Launch, Slot
from gpudsl.compiler.lower.ops import ProgramResult, ScalarArgument
from gpudsl.graph.graph import Path
from gpudsl.graph.primitives import Constant

# An integer constant on the right of these is part of the code, which it makes much shorter.
# Any other is an argument, because constants are often lengths, and those must not recompile.
_WANT_LITERALS = {"pow", "bitwise_left_shift", "bitwise_right_shift"}


def outline(group: FusionGroup) -> Launch:
    """The group's kernel, and what to pass to it."""
    outliner = _Outliner(group)
    numbers: dict[Element | Synthetic, int] = {}
    for definition in reversed(group.definitions):
        operands = tuple([numbers[operand] for operand in definition.operands])
        numbers[definition.value] = outliner.define(definition, operands)
    writes = tuple(
        k.Write(outliner.buffer(slot), offset, numbers[element])
        for slot, offset, element in group.writes
    )
    # Only the order of levels matters, so the kernels of one layer equal those of the next.
    levels = sorted({0, *(axis.level for axis in group.axes)})
    axes = tuple(axis._replace(level=levels.index(axis.level)) for axis in group.axes)
    kernel = k.Kernel(axes, group.grid, outliner.values.done(), writes)
    scalars = tuple(op for op, _ in outliner.scalars.values())
    return Launch(kernel, tuple(outliner.buffers), scalars, _origins(group))


def _origins(group: FusionGroup) -> tuple[Path, ...]:
    """The user's steps that a group computes. To view the result of one is not to compute it."""
    origins = group.analysis.origins
    work = [x for x in group.definitions if x.operands and isinstance(x.value, Element)]
    viewed = origins(x.value.step_id for x in work if x.source is None) - origins(group.sources())
    computed = viewed | origins(x.value.step_id for x in work if x.source is not None)
    return tuple(sorted(computed or origins(group.serves)))


class _Outliner:
    """Numbers a kernel's values, buffer arguments and scalar arguments."""

    def __init__(self, group: FusionGroup) -> None:
        self.steps, self.values = group.steps, k.Values()
        self.axes, self.is_piecewise = group.axes, group.is_piecewise
        self.buffers: dict[Slot, int] = {}
        self.scalars: dict[int, tuple[ScalarArgument, int]] = {}  # By step.
        self.constants: dict[int, Constant] = {}  # By the number of the value.

    def buffer(self, slot: Slot) -> int:
        return self.buffers.setdefault(slot, len(self.buffers))

    def define(self, definition: Definition, operands: tuple[int, ...]) -> int:
        """The number of a value or, where a whole buffer was asked for, of that buffer."""
        value, source, _, position = definition
        add, (op, _, shape, dtype) = self.values.add, self.steps[value.step_id]
        match source:
            case Slot() if isinstance(value, Synthetic) or value.index == BUFFER:
                return self.buffer(source)
            case Slot():
                assert isinstance(value, Element)
                size = math.prod(shape) if self.is_piecewise else None
                read = k.Read(self.buffer(source), offset_of(value.index, shape), size)
                return add(read.narrowed(self.axes), (), dtype)
            case None if operands:
                return operands[0]
            case None:
                assert isinstance(op, ScalarArgument)
                _, number = self.scalars.setdefault(value.step_id, (op, len(self.scalars)))
                scalar = add(k.Scalar(number), (), dtype)
                if isinstance(op, Constant):
                    self.constants[scalar] = op
                return scalar
            case k.Position() | k.Within():
                return add(source, (), I64 if isinstance(source, k.Position) else BOOL)
            case k.Pick():
                return add(source, (self._run(definition, operands),), dtype)
            case k.Digits():
                return add(source, operands, I32)
            case k.Read() | k.Gather() | k.Scatter():
                return add(replace(source, buffer=operands[-1]), operands[:-1], dtype)
            case k.Apply(name) if name in _WANT_LITERALS and is_integer(dtype):
                if operands[1] in self.constants:
                    operands = (operands[0], add(self.constants[operands[1]], (), dtype))
            case k.Apply("where"):
                operands = (operands[0], *(self._if_identity(x, dtype) for x in operands[1:]))
        result = add(source, operands, dtype)
        if position is not None:
            result = add(k.Apply("add"), (result, add(k.Position(position), (), I64)), I64)
        return result

    def _if_identity(self, number: int, dtype: DType) -> int:
        """A literal for the identity of a sum, a minimum or a maximum, so that masks can narrow."""
        constant = self.constants.get(number)
        if constant is None or is_half(dtype) or not (is_float(dtype) or is_integer(dtype)):
            return number
        ends = (-math.inf, math.inf) if is_float(dtype) else extremes(dtype)
        is_identity = constant.value(dtype) in (0, *ends)
        return self.values.add(constant, (), dtype) if is_identity else number

    def _run(self, definition: Definition, operands: tuple[int, ...]) -> int:
        op, sources, _, _ = self.steps[definition.value.step_id]
        assert isinstance(op, ProgramResult)
        count = len(op.flat.parameters)
        arguments, buffers = operands[:count], iter(operands[count:])
        tensors = [self.steps[source] for source in sources[count:]]
        tables = tuple((next(buffers) if x.nbytes else None, x.shape) for x in tensors)
        if definition.position is not None:
            arguments += (self.values.add(k.Position(definition.position), (), I64),)
        return self.values.add(k.Run(op.flat, tables), arguments, BOOL)
