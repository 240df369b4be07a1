"""Checks a graph that tracing did not make, so that no interpreter is given one it cannot trust."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from gpudsl.base.dtypes import BOOL, I64, DType, is_half, is_integer
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.node import MAX_RANK, check_size
from gpudsl.graph.scalar_validation import check_operation, check_program, require

Kind: TypeAlias = tuple[Shape, DType]

_CALLS = ("matmul", "softmax")
_IN_A_CALL = p.Input | p.Constant | p.Map | p.View | p.Reduce
_SEVERAL = p.Control | p.Run
_MOST_PAIRS = 1 << 20  # Of the parts of an assembly that must be compared.


def validate(graph: Graph, inputs: Sequence[Kind], scalars: Sequence[DType] = ()) -> None:
    """Raises `InvalidArgument`, naming the first step that breaks a rule of its primitive."""
    for at, step in enumerate(graph.steps):
        try:
            require(all(0 <= x < at for x in step.operands), "its operands must be earlier steps")
            require(len(step.shape) <= MAX_RANK, "its rank is too high")
            require(all(size >= 0 for size in step.shape), "a length is negative")
            check_size(step.shape, step.dtype)
            xs = [graph.steps[each] for each in step.operands]
            takes_several = any(isinstance(x.op, _SEVERAL) for x in xs)
            require(
                takes_several == isinstance(step.op, p.Result), "only Result takes several values"
            )
            found = _kind(step, xs, inputs, scalars)
            require(found == step[2:], f"it gives {found[1]}{list(found[0])}, not {step.kind}")
        except GPUError as error:
            raise InvalidArgument(f"step {at}, {type(step.op).__name__}: {error.message}") from None
    for at in graph.outputs:
        is_value = 0 <= at < len(graph.steps) and not isinstance(graph.steps[at].op, _SEVERAL)
        require(is_value, f"output {at} is not a step with one value")


def _kind(step: Step, xs: list[Step], inputs: Sequence[Kind], scalars: Sequence[DType]) -> Kind:
    op, _, shape, dtype = step
    match op, xs:
        case p.Input(index), [] if 0 <= index < len(inputs):
            return inputs[index]
        case p.Parameter(index), [] if 0 <= index < len(scalars):
            return (), scalars[index]
        case p.Constant(bits), [] if len(bits) == dtype.itemsize:
            require(dtype != BOOL or bits[0] < 2, "a bool is 0 or 1")
            return (), dtype
        case p.Iota(), [] if len(shape) == 1:
            return shape, I64
        case p.Map(name), [_, *_]:
            check_operation(name, [x.dtype for x in xs], dtype)
            widest = max((x.shape for x in xs), key=len)
            require(all(x.shape in (widest, ()) for x in xs), "its operands' shapes differ")
            return widest, dtype
        case p.Reshape() | p.Broadcast() | p.Transpose() | p.Slice() | p.Window(), [x]:
            return _view(op, x.shape, shape), x.dtype
        case p.Assemble(places), [first, *_] if len(places) == len(xs):
            for place, x in zip(places, xs, strict=True):
                _view(place, shape, x.shape)
                require(x.dtype == dtype and x.nbytes > 0, "a part is empty or of another type")
            require(_covers(shape, places, xs), "its parts do not cover it")
            return shape, first.dtype
        case p.CheckIndex(_, length), [x] if is_integer(x.dtype) and 0 <= length < 2**63:
            return x.shape, I64
        case p.Gather(axis), [x, at] if 0 <= axis < len(x.shape) and at.dtype == I64:
            require(x.shape[axis] > 0 or 0 in shape, "it reads from an empty axis")
            return (*x.shape[:axis], *at.shape, *x.shape[axis + 1 :]), x.dtype
        case p.Scatter(combine), [x, at, new] if len(x.shape) == 2 and len(at.shape) == 1:
            fits = at.dtype == I64 and new[2:] == ((at.shape[0], x.shape[1]), x.dtype)
            require(fits, "its updates do not fit")
            return x.shape, x.dtype if combine == "set" else _folded(combine, x.dtype)
        case p.Sort(), [x] if x.shape:
            return x.shape, I64
        case p.Scan(monoid, axis), [x] if 0 <= axis < len(x.shape) and not monoid.startswith("arg"):
            return x.shape, _folded(monoid, x.dtype)
        case p.Reduce(monoid, axes), [x] if list(axes) == sorted({*axes} & {*range(len(x.shape))}):
            require(len(axes) == 1 or not monoid.startswith("arg"), "it takes one axis")
            require(monoid in ("sum", "prod") or all(x.shape[k] for k in axes), "an axis is empty")
            kept = tuple(1 if k in axes else size for k, size in enumerate(x.shape))
            return kept, _folded(monoid, x.dtype)
        case p.Call(name, body), _ if name in _CALLS and len(body.outputs) == 1:
            return _call(name, body, xs)
        case p.Loop() | p.Branch(), [flag, *_] if flag[2:] == ((), BOOL):
            _control(op, [x[2:] for x in xs])
            return (), BOOL
        case p.Run(program, False), _ if program.functions:
            count = len(program.functions[0].parameters)
            require(all(x.shape in (shape, ()) for x in xs[:count]), "an argument's shape differs")
            check_program(program, [x.dtype for x in xs[:count]], [x[2:] for x in xs[count:]])
            return shape, BOOL
        case p.Result(index), [x] if 0 <= index < len(results := _results(x)):
            return results[index]
    raise InvalidArgument("its fields and operands do not fit each other")


def _folded(monoid: str, dtype: DType) -> DType:
    adds_bools = dtype == BOOL and monoid in ("sum", "prod")
    require(not (is_half(dtype) or adds_bools), f"{dtype} has no {monoid}")
    return I64 if monoid.startswith("arg") else dtype


def _view(op: p.View, source: Shape, shape: Shape) -> Shape:
    rank = len(source)
    match op:
        case p.Reshape() if math.prod(source) == math.prod(shape):
            return shape
        case p.Broadcast() if len(shape) == rank:
            require(all(a in (1, b) for a, b in zip(source, shape, strict=True)), "it shrinks")
            return shape
        case p.Transpose(axes) if sorted(axes) == list(range(rank)):
            return tuple(source[each] for each in axes)
        case p.Slice(starts, steps) if len(starts) == len(steps) == len(shape) == rank:
            for start, by, count, size in zip(starts, steps, shape, source, strict=True):
                ends = (start, start + by * (count - 1)) if count else ()
                is_plain = by != 0 if count > 1 else by == 1 and (count or not start)
                require(bool(is_plain) and all(0 <= x < size for x in ends), "it is out of bounds")
            return shape
        case p.Window(axis) if 0 <= axis < rank and shape and shape[-1] <= source[axis]:
            slid = source[axis] - shape[-1] + 1
            return (*source[:axis], slid, *source[axis + 1 :], shape[-1])
    raise InvalidArgument(f"it cannot make {list(shape)} of {list(source)}")


def _covers(shape: Shape, places: Sequence[p.Slice], parts: Sequence[Step]) -> bool:
    """Either one is the whole, or they add up to it and no two meet."""
    sizes, whole = [math.prod(x.shape) for x in parts], math.prod(shape)
    if whole in sizes:
        return True
    boxes = [
        [_run(a, by, n) for a, by, n in zip(*x, strict=True)]
        for x in ((at.starts, at.steps, x.shape) for at, x in zip(places, parts, strict=True))
    ]
    axis = max(range(len(shape)), key=lambda k: len({box[k].start for box in boxes}))
    boxes.sort(key=lambda box: box[axis].start)
    reaching: list[list[range]] = []
    for box in boxes:
        reaching = [each for each in reaching if each[axis].stop >= box[axis].start]
        if len(reaching) * len(boxes) > _MOST_PAIRS:
            raise InvalidArgument("too many of its parts are interleaved")
        if any(all(map(_meet, box, each)) for each in reaching):
            return False
        reaching.append(box)
    return sum(sizes) == whole


def _run(start: int, by: int, count: int) -> range:
    last = start + by * (count - 1)
    return range(min(start, last), max(start, last), abs(by))


def _meet(a: range, b: range) -> bool:
    """Whether two runs share a position. Each includes its `stop`."""
    common = math.gcd(a.step, b.step)
    if (b.start - a.start) % common:
        return False
    period, turns = math.lcm(a.step, b.step), b.step // common
    some = a.start + a.step * ((b.start - a.start) // common * pow(a.step // common, -1, turns))
    low = max(a.start, b.start)
    return low + (some - low) % period <= min(a.stop, b.stop)


def _call(name: str, body: Graph, xs: list[Step]) -> Kind:
    require(all(isinstance(x.op, _IN_A_CALL) for x in body.steps), "its body has other steps")
    validate(body, [x[2:] for x in xs])
    found = body.steps[body.outputs[0]][2:]
    if name == "softmax":
        require([x[2:] for x in xs] == [found] and bool(found[0]), "it keeps its operand's type")
        return found
    require(len(xs) == 2 and len(xs[0].shape) == len(xs[1].shape) > 1, "it takes two matrices")
    (*batch, rows, terms), (*same, again, columns) = xs[0].shape, xs[1].shape
    require((batch, terms, xs[0].dtype) == (same, again, xs[1].dtype), "its operands do not fit")
    sums = [x.op for x in body.steps if isinstance(x.op, p.Reduce | p.Map)]
    is_product = sums == [p.Map("multiply"), p.Reduce("sum", (len(batch) + 1,))]
    require(is_product and found == ((*batch, rows, columns), xs[0].dtype), "it is no product")
    return found


def _control(op: p.Control, operands: list[Kind]) -> None:
    require(isinstance(op, p.Loop) or len(op.bodies) == 2, "it has two bodies")
    for body in op.bodies:
        validate(body, operands)
    first, *others = ([body.steps[at][2:] for at in body.outputs] for body in op.bodies)
    if isinstance(op, p.Loop):
        require(bool(first) and (op.trips or 0) >= 0, "it has no flag, or negative trips")
        others = [operands[: len(first)]]
    require([first] == others, "its values change their types")


def _results(x: Step) -> list[Kind]:
    if isinstance(x.op, p.Run):
        return [(x.shape, each) for each in x.op.program.functions[0].results]
    assert isinstance(x.op, p.Control)
    return [x.op.bodies[0].steps[at][2:] for at in x.op.bodies[0].outputs]
