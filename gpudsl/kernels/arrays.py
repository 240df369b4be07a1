"""Indexes tensors, tuples and local arrays, with a check wherever an index may be out of range."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from gpudsl.base.dtypes import BOOL, I64, U64, is_float
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels.arithmetic import select
from gpudsl.kernels.values import (
    INT,
    TRUTH,
    Array,
    Conflict,
    Number,
    Scalar,
    Type,
    Value,
    Whole,
    described,
    joined,
)
from gpudsl.kernels.writer import NotWhole, Writer

MOST_ELEMENTS = 1024  # In all the local arrays of a program.
_MOST_STORES = 16  # A longer run of one value is stored by a loop.
_MOST_CHOICES = 64  # In a tuple whose index is not a constant: each costs two operations.


def int64(value: int) -> s.Literal:
    """A position or a length."""
    return s.Literal.of(value, I64)


def integer(w: Writer, value: Value, what: str) -> s.Operand:
    """An index or a bound as an int64. A uint64 that is too large becomes the largest."""
    x = w.number(value)
    if is_float(x.dtype):
        raise w.refusal(f"{what} must be an integer, not {described(x)}", "use `int(x)` or `//`")
    if x.dtype == U64:
        x = Scalar(x.type, w.let("minimum", U64, w.operand(x), s.Literal.of(2**63 - 1, U64)))
    return w.cast(x, I64)


def length(w: Writer, value: Value) -> Scalar:
    """`len(value)`."""
    if isinstance(value, tuple | Array):
        return w.constant(len(value) if isinstance(value, tuple) else value.size)
    if isinstance(value, Whole) and value.rank:
        return Scalar(INT, w.length(value, 0))
    raise not_whole(w, value, "has no length")


def not_whole(w: Writer, value: Value, what: str) -> NotWhole:
    """For what was needed as a tensor."""
    advice = "use a tuple, a list of numbers, or a tensor that is passed whole or captured"
    return NotWhole(value, w.refusal(f"{described(value)} {what}", advice))


def items(w: Writer, value: Value) -> tuple[Value, ...]:
    """All of a tuple or a local array."""
    if isinstance(value, Array):
        return tuple(load(w, value, w.constant(k)) for k in range(value.size))
    if not isinstance(value, tuple):
        raise w.refusal(
            f"a tuple or a list is needed here, not {described(value)}",
            "only those have a fixed number of items: go through a tensor in a `for` loop",
        )
    return value


def load(w: Writer, value: Value, index: Value) -> Value:
    """`value[index]`."""
    if isinstance(value, tuple):
        return _item(w, value, index)
    if isinstance(value, Array):
        return element(w, value, place(w, value, index))
    if not isinstance(value, Whole):
        raise not_whole(w, value, "cannot be indexed")
    position, target = _offset(w, value, index), w.variable(value.dtype)
    w.code.append(s.Load(target, value.table, position))
    return Scalar(Number(value.dtype), target)


def element(w: Writer, array: Array, position: s.Operand) -> Scalar:
    """Reads an element of a local array."""
    kind = element_type(w, array)
    target = w.variable(kind.dtype)
    w.code.append(s.Load(target, _local(w, array), position))
    return Scalar(kind, target)


def place(w: Writer, value: Array | tuple[Value, ...], index: Value) -> s.Operand:
    """The position that an index stands for."""
    size = value.size if isinstance(value, Array) else len(value)
    given = integer(w, index, "an index")
    if isinstance(given, s.Literal) and not -size <= (known := given.value.item()) < size:
        advice = f"it has {size} item{'s' * (size != 1)}, counted from 0"
        raise w.refusal(f"index {known} is out of range for {described(value)}", advice)
    return _checked(w, given, int64(size), (0, size))


def store(w: Writer, array: Array, position: s.Operand, value: Value) -> None:
    """Writes an element. The array's type widens to hold it."""
    x = w.number(value)
    _widen(w, array, x.type)
    local = _local(w, array)
    w.code.append(s.Store(local, position, w.operand(x, local.dtype)))


def made(w: Writer, site: Hashable, owner: object, run: Sequence[Value], times: int) -> Array:
    """`[*run] * times`."""
    if any(isinstance(each, Array | tuple) for each in run):
        raise w.refusal("a list holds only numbers", "use one flat list, as in `a[i * n + j]`")
    array, xs = Array(site, len(run) * times, owner), [w.number(each) for each in run]
    if array.size <= 0:
        raise w.refusal("a list cannot be empty or grow", "give it its size: `[0.0] * 8`")
    total = array.size + sum(each.size for each in w.attempt.locals.values())
    if total > MOST_ELEMENTS:
        error = w.refusal(
            f"this makes {total} elements in lists, and a kernel can have {MOST_ELEMENTS}",
            "use smaller lists, or read from a tensor",
        )
        if array.size > MOST_ELEMENTS:
            raise error
        w.attempt.doubts.append(error)
    kind: Type = xs[0].type
    for x in xs:
        kind = joined(kind, x.type)
    w.attempt.guesses.setdefault(site, kind)
    _widen(w, array, kind)
    if times == 1 or array.size <= _MOST_STORES:
        for k, x in enumerate(xs * times):
            store(w, array, int64(k), x)
        return array
    counter, label, body = w.variable(I64), w.next_number(), list[s.Statement]()
    with w.writing(body):
        for x in xs:
            store(w, array, counter, x)
            body.append(s.Let(counter, "add", (counter, int64(1))))
        body.append(s.If(w.let("equal", BOOL, counter, int64(array.size)), (s.Exit(label),)))
    w.code += [s.Let(counter, "cast", (int64(0),)), s.Block(label, (s.Loop(tuple(body)),))]
    return array


def element_type(w: Writer, array: Array) -> Number:
    """The type that an annotation has fixed, or else one that holds all that is stored."""
    guesses = w.attempt.guesses
    kind = guesses.get((array.site, "declared"), guesses[array.site])
    assert isinstance(kind, Number)
    return kind


def declare(w: Writer, array: Array, kind: Number) -> None:
    """Fixes the type of the elements."""
    if w.attempt.widen((array.site, "declared"), kind) != kind:
        raise w.refusal("this list is annotated with two types", "make the annotations agree")


def _widen(w: Writer, array: Array, found: Type) -> None:
    if (array.site, "declared") in w.attempt.guesses:
        assert isinstance(found, Number)
        if is_float(found.dtype) and not is_float(element_type(w, array).dtype):
            what = f"{described(found)} goes into a list of {element_type(w, array).dtype}"
            raise w.refusal(what, "convert it first, as in `int(x)`")
    elif isinstance(kind := w.attempt.widen(array.site, found), Conflict):
        raise w.refusal(f"an element of this list is {kind.what}", kind.advice)


def _local(w: Writer, array: Array) -> s.Local:
    new = s.Local(len(w.attempt.locals), element_type(w, array).dtype, array.size)
    return w.attempt.locals.setdefault(array.site, new)


def _item(w: Writer, values: tuple[Value, ...], index: Value) -> Value:
    position = place(w, values, index)
    if isinstance(position, s.Literal):
        return values[int(position.value.item())]
    xs = [each for each in values if isinstance(each, Scalar)]
    if len(xs) != len(values) or not 0 < len(xs) <= _MOST_CHOICES:
        raise w.refusal(
            f"only a tuple of 1 to {_MOST_CHOICES} numbers takes an index that is not a constant",
            "loop over the tuple itself, or capture a NumPy array in its place",
        )
    # A constant must go straight to the type of the result, or it would be rounded twice.
    kind: Type = xs[0].type
    for x in xs:
        kind = joined(kind, x.type)
    if isinstance(kind, Number):
        xs = [Scalar(kind, w.operand(x, kind.dtype)) for x in xs]
    result = xs[0]
    for k, x in enumerate(xs[1:], 1):
        result = select(w, Scalar(TRUTH, w.let("equal", BOOL, position, int64(k))), x, result)
    return result


def _offset(w: Writer, whole: Whole, index: Value) -> s.Operand:
    indices = index if isinstance(index, tuple) else (index,)
    if len(indices) != whole.rank:
        raise w.refusal(
            f"a tensor of rank {whole.rank} takes as many indices, not {len(indices)}",
            "read one element at a time, as in `t[i, j]`",
        )
    offset: s.Operand = int64(0)
    for axis, each in enumerate(indices):
        size = w.length(whole, axis)
        position = _checked(w, integer(w, each, "an index"), size, (axis, whole.table))
        offset = (
            w.let("add", I64, w.let("multiply", I64, offset, size), position) if axis else position
        )
    return offset


def _checked(w: Writer, index: s.Operand, size: s.Operand, bounds: object) -> s.Operand:
    """`index`, wrapped if it is negative. The element fails if it is out of range."""
    below = w.ranges.get(index)
    if isinstance(size, s.Literal):
        if isinstance(index, s.Literal):
            return int64(index.value.item() % size.value.item())
        if isinstance(below, s.Literal) and below.value.item() <= size.value.item():
            return index
    if below == size:
        return index
    position = index
    if isinstance(index, s.Literal):
        position = w.let("add", I64, index, size) if index.value.item() < 0 else index
    elif below is None:
        is_negative = w.let("less", BOOL, index, int64(0))
        position = w.let("where", I64, is_negative, w.let("add", I64, index, size), index)
    unsigned = (w.cast(Scalar(INT, each), U64) for each in (size, position))
    failure = s.Fail(w.reason(bounds=bounds), index)
    w.code.append(s.If(w.let("less_equal", BOOL, *unsigned), (failure,)))
    return position
