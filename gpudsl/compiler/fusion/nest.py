"""Arranges a simplified kernel as a loop nest, with each value hoisted as far out as it can go.

This tree is what every schedule starts from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import innermost
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.graph.primitives import Constant


class Loop(NamedTuple):
    """A loop, or the top of the kernel when `axis` is None.

    Attributes:
        body: The positions of values, and inner loops, in order.
        folds: The values that accumulate once in each iteration.
        fills: The table that gets an element in each iteration.
        writes: The kernel's writes, in the innermost loop of the grid.
    """

    axis: int | None
    body: tuple[int | Loop, ...]
    folds: tuple[int, ...] = ()
    fills: int | None = None
    writes: tuple[k.Write, ...] = ()

    def inner(self) -> list[Loop]:
        """The loops directly inside this one."""
        return [item for item in self.body if isinstance(item, Loop)]

    def values(self) -> list[int]:
        """The values directly inside this loop."""
        return [item for item in self.body if isinstance(item, int)]

    def walk(self) -> Iterator[Loop]:
        """This loop and all of those within it."""
        yield self
        for loop in self.inner():
            yield from loop.walk()


def nest(kernel: k.Kernel) -> Loop:
    """The loops of `kernel`.

    Within a loop, items go by *stage*: the level of the last reduction that they wait for. A shared
    reduction loop opens its stage, and so runs after all that any of its folds needs.
    """
    scopes: list[int | None] = []
    stages: list[int] = []
    items: dict[int | None, list[tuple[tuple[float, int, int], bool, int]]] = defaultdict(list)
    folds: dict[int | None, list[int]] = defaultdict(list)
    fills: dict[int | None, int] = {}

    def chain(axes: tuple[int, ...], stage: float, value_id: int) -> None:
        for depth, axis in enumerate(axes):
            order = (float("inf") if depth else stage, value_id, 1)
            items[kernel.axes[axis].parent].append((order, True, axis))

    for value_id, (op, operands, _) in enumerate(kernel.values):
        stage = max([stages[operand] for operand in operands], default=0)
        if isinstance(op, k.Fold | k.Table):
            scope = kernel.axes[op.axes[0]].parent
        else:
            moves = [axis for axis, _ in op.offset.terms] if isinstance(op, k.ADDRESSED) else []
            scope = innermost([*moves, *(scopes[operand] for operand in operands)])
        if isinstance(op, k.Scatter):  # It may overwrite what any reduction reads.
            stage = max((axis.level for axis in kernel.axes), default=0)
        if isinstance(op, k.Fold):
            stage = kernel.axes[op.axes[0]].level
            if op.axes[0] not in folds:
                chain(op.axes, stage, -1)
            folds[op.axes[0]].append(value_id)
        else:
            items[scope].append(((stage, value_id, 0), False, value_id))
        if isinstance(op, k.Table):
            chain(op.axes, stage, value_id)
            fills[op.axes[-1]] = value_id
        scopes.append(scope)
        stages.append(stage)
    chain(kernel.grid, float("inf"), 0)

    def build(axis: int | None) -> Loop:
        body = tuple(
            build(number) if is_loop else number for _, is_loop, number in sorted(items[axis])
        )
        writes = kernel.writes if axis == innermost(kernel.grid) else ()
        return Loop(axis, body, tuple(folds[axis]), fills.get(axis), writes)

    return build(None)


def render(kernel: k.Kernel | CustomKernel) -> str:
    """The nest as text."""
    if not isinstance(kernel, k.Kernel):
        return kernel.render()
    return "\n".join(_lines(kernel, nest(kernel)))


def _lines(kernel: k.Kernel, loop: Loop) -> Iterator[str]:
    for item in loop.body:
        if isinstance(item, Loop):
            assert item.axis is not None
            extent, _, _, _, limit = kernel.axes[item.axis]
            bound = f"min({extent}, {limit})" if limit else extent
            yield f"{'parallel' if item.axis in kernel.grid else 'for'} i{item.axis} < {bound}:"
            yield from ("  " + line for line in _lines(kernel, item))
        else:
            yield f"v{item}: {kernel.values[item].dtype} = {format_value(kernel.values[item])}"
    for value_id in loop.folds:
        fold = kernel.values[value_id]
        yield f"v{value_id}: {fold.dtype} <- {format_value(fold)}"
    if loop.fills is not None:
        table, operands, _ = kernel.values[loop.fills]
        assert isinstance(table, k.Table)
        if isinstance(table, k.RowTable):
            yield f"v{loop.fills} <- {table.routine.name}({', '.join(f'v{x}' for x in operands)})"
        else:
            yield f"v{loop.fills}[{table.offset}] = v{operands[0]}"
    for buffer, offset, value in loop.writes:
        yield f"buffer{buffer}[{offset}] = v{value}"


def format_value(value: k.Value) -> str:
    """An expression as text."""
    operands = ", ".join(f"v{operand}" for operand in value.operands)
    match value.op:
        case k.Scalar(number):
            return f"scalar{number}"
        case Constant() as constant:
            return str(constant.value(value.dtype))
        case k.Read(buffer, offset):
            return f"buffer{buffer}[{offset}]"
        case k.Gather(buffer, offset, stride):
            return f"buffer{buffer}[{offset} + {stride}*{operands}]"
        case k.Scatter(buffer, offset, stride, _, combine):
            position, update, _ = value.operands
            return f"{combine}(buffer{buffer}[{offset} + {stride}*v{position}], v{update})"
        case k.BlockScan(monoid, word=word):
            return (
                f"running {monoid}({operands})" if word is None else f"{monoid}({operands}).{word}"
            )
        case k.Scan(monoid):
            return f"running {monoid}(v{value.operands[0]}) from v{value.operands[1]}"
        case k.Run(flat):
            return f"{flat.name}({operands})"
        case k.Pick(number):
            return f"{operands}.{number}"
        case k.Position(offset):
            return str(offset)
        case k.Digits(offset, digits):
            text = f"({offset})" if " " in str(offset) else str(offset)
            return " + ".join(filter(None, [operands, *(x.spelled(text) for x in digits)])) or "0"
        case k.Within(offset, length):
            return f"0 <= {offset} < {length}"
        case k.Table(size=size):
            return f"table({size})"
        case k.Lookup(offset):
            return f"{operands}[{offset}]"
        case k.Fold() as fold:
            return f"{fold.label}({operands})"
        case k.Apply(name) | k.Combine(name):
            return f"{name}({operands})"
