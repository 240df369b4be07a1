"""What is known of integer steps: the interval of their values, and their strides if affine."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import I64, extremes, is_float, is_integer
from gpudsl.compiler.lower.facts import squeezed
from gpudsl.compiler.lower.ops import Counter
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Step

Interval: TypeAlias = tuple[int, int]  # Both ends are included.


class Known(NamedTuple):
    """All elements of a step lie from `low` to `high`.

    With `strides`, each is the first plus the sum of its index times those, wrapping at 64 bits.
    """

    low: int
    high: int
    strides: tuple[int, ...] | None = None


def extend_known(
    known: list[Known | None], steps: Sequence[Step], inputs: Mapping[int, Known]
) -> list[Known | None]:
    """Appends to `known`, which describes the first of `steps`, the same for the rest.

    `inputs` describes some inputs, by their numbers.

    The result of a `CheckIndex` counts as in range. If it is not, the graph has failed by then.
    """
    for step in steps[len(known) :]:
        if is_float(step.dtype):
            known.append(None)
            continue
        if isinstance(step.op, p.Input) and step.op.index in inputs:
            known.append(inputs[step.op.index])
            continue
        operands = [known[x] for x in step.operands]
        least, greatest = map(int, extremes(step.dtype))
        low, high = _interval(step, steps, operands) or (least, greatest)
        if low < least or high > greatest:  # It may wrap.
            low, high = least, greatest
        known.append(Known(low, high, _strides(step, steps, operands)))
    return known


def known_inputs(
    step: Step, steps: Sequence[Step], known: Sequence[Known | None]
) -> dict[int, Known]:
    """What holds of the inputs of a step's bodies in every run: of captures, and of a counter."""
    carried = len(step.op.body.outputs) if isinstance(step.op, p.Loop) else 0
    inputs = {n: found for n, x in enumerate(step.operands) if n >= carried and (found := known[x])}
    if carried > 1 and (counter := _counter(step, steps, known, inputs)):
        inputs[1] = counter
    return inputs


def _counter(
    loop: Step, steps: Sequence[Step], known: Sequence[Known | None], inputs: Mapping[int, Known]
) -> Known | None:
    """The carry after the flag, if it moves by one and each pass needs it to be short of a bound.

    That is so in a `fori_loop` whose bounds are tensors. Being short of any bound, it cannot wrap.
    """
    assert isinstance(loop.op, p.Loop)
    body, (flag, start) = loop.op.body, loop.operands[:2]
    entry, (again, following) = steps[flag], (body.steps[x] for x in body.outputs[:2])
    if (entry.op, again.op, following.op) != (p.Map("less"), p.Map("less"), p.Map("add")):
        return None
    before, stride = (body.steps[x].op for x in following.operands)
    if before != p.Input(1) or not (isinstance(stride, p.Constant) and is_integer(following.dtype)):
        return None
    moved = int.from_bytes(stride.value(following.dtype).tobytes(), sys.byteorder, signed=True)
    own, other = (0, 1) if moved > 0 else (1, 0)
    is_tested = entry.operands[own] == start and again.operands[own] == body.outputs[1]
    if abs(moved) != 1 or not is_tested:
        return None
    first, stop = known[start], known[entry.operands[other]]
    later = extend_known([], body.steps, inputs)[again.operands[other]]
    if not (first and stop and later):
        return None
    low = first.low if moved > 0 else min(stop.low, later.low) + 1
    high = max(stop.high, later.high) - 1 if moved > 0 else first.high
    return Known(low, high, ()) if low <= high else None


def _interval(step: Step, steps: Sequence[Step], xs: Sequence[Known | None]) -> Interval | None:
    match step.op, xs:
        case p.Constant() as constant, _:
            return (int(constant.value(step.dtype).item()),) * 2
        case Counter(_, trips), _:
            return 0, trips - 1
        case p.Iota() | p.Sort(), _:
            return 0, step.shape[-1] - 1
        case p.CheckIndex(_, length), _ if length:
            return 0, length - 1
        case p.Reduce("argmin" | "argmax", (axis,)), _:
            return 0, steps[step.operands[0]].shape[axis] - 1
        case op, [Known(low, high), *_] if isinstance(op, p.View | p.Gather):
            return low, high
        case p.Assemble(), _:
            return min(x.low for x in xs if x), max(x.high for x in xs if x)
        case p.Map("cast"), [Known(low, high)] if step.dtype.kind != "b":
            return low, high
        case p.Map("negative"), [Known(low, high)]:
            return -high, -low
        case p.Map("abs"), [Known(low, high)] if step.dtype.kind != "b":
            return max(low, -high, 0), max(-low, high)
        case p.Map("where"), [_, Known() as a, Known() as b]:
            return min(a.low, b.low), max(a.high, b.high)
        case p.Map(name), [Known() as a, Known() as b] if step.dtype.kind != "b":
            return _binary(name, a, b)
    return None


def _binary(name: str, a: Known, b: Known) -> Interval | None:
    corners = list(itertools.product(a[:2], b[:2]))
    match name:
        case "add":
            return a.low + b.low, a.high + b.high
        case "subtract":
            return a.low - b.high, a.high - b.low
        case "multiply":
            return min(x * y for x, y in corners), max(x * y for x, y in corners)
        case "minimum":
            return min(a.low, b.low), min(a.high, b.high)
        case "maximum":
            return max(a.low, b.low), max(a.high, b.high)
        case "floor_divide" if b.low > 0:
            return min(x // y for x, y in corners), max(x // y for x, y in corners)
        case "remainder" if b.low > 0:
            return 0, b.high - 1
        case "bitwise_right_shift" if b.low >= 0:
            shifted = [x >> min(y, 64) for x, y in corners]
            return min(shifted), max(shifted)
        case "bitwise_left_shift" if a.low >= 0 and 0 <= b.low <= b.high < 64:
            return a.low << b.low, a.high << b.high
        case "bitwise_or" | "bitwise_xor" if min(a.low, b.low) >= 0:
            return 0, (1 << max(a.high, b.high).bit_length()) - 1
        case "bitwise_and" if max(a.low, b.low) >= 0:
            return 0, min(x.high for x in (a, b) if x.low >= 0)
    return None


def _strides(
    step: Step, steps: Sequence[Step], xs: Sequence[Known | None]
) -> tuple[int, ...] | None:
    op, operands, shape, dtype = step
    if not squeezed(shape):
        return (0,) * len(shape)
    if isinstance(op, p.Iota):
        return (1,)
    if dtype != I64 or not all(x and x.strides is not None for x in xs):
        return None
    # An operand of a `Map` may have no axes.
    strides = [x.strides or (0,) * len(shape) for x in xs if x]
    match op, strides:
        case p.Map("add"), [a, b]:
            return tuple(x + y for x, y in zip(a, b, strict=True))
        case p.Map("subtract"), [a, b]:
            return tuple(x - y for x, y in zip(a, b, strict=True))
        case p.Map("negative"), [a]:
            return tuple(-x for x in a)
        case p.Map("multiply"), [a, b]:
            for factor, other in ((xs[0], b), (xs[1], a)):
                if factor and factor.low == factor.high:
                    return tuple(factor.low * x for x in other)
        case p.Broadcast(), [a]:
            return a
        case p.Slice(_, by), [a]:
            return tuple(x * y * (n > 1) for x, y, n in zip(a, by, shape, strict=True))
        case p.Transpose(order), [a]:
            return tuple(a[axis] for axis in order)
        case p.Reshape(), [a] if squeezed(source := steps[operands[0]].shape) == squeezed(shape):
            moving = (x for x, size in zip(a, source, strict=True) if size != 1)
            return tuple(0 if size == 1 else next(moving) for size in shape)
    return None
