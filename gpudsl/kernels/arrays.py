"""Indexing of tensors, tuples and local arrays (lists) in a kernel, with bounds checks."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from gpudsl.base.dtypes import BOOL, I64, U64, is_float
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import values as v
from gpudsl.kernels.arithmetic import select
from gpudsl.kernels.values import Conflict, LocalArray, Scalar, ScalarType, TensorArg, Type, Value
from gpudsl.kernels.writer import NeedsTensor, Writer

_MAX_ELEMENTS = 1024  # The total over all local arrays of a program.
_MAX_UNROLLED_STORES = 16  # A longer `[x] * n` is filled by a loop.
_MAX_SELECTS = 64  # Items of a tuple with a run-time index. Each costs two operations.


def int64(value: int) -> s.Literal:
    """An int64 literal."""
    return s.Literal.of(value, I64)


def integer(w: Writer, value: Value, what: str) -> s.Operand:
    """An index or a bound as an int64 operand. A uint64 saturates."""
    x = w.as_scalar(value)
    if is_float(x.dtype):
        raise w.error(f"{what} must be an integer, not {v.describe(x)}", "use `int(x)` or `//`")
    if x.dtype == U64:
        x = Scalar(x.type, w.let("minimum", U64, w.operand(x), s.Literal.of(2**63 - 1, U64)))
    return w.cast(x, I64)


def length(w: Writer, value: Value) -> Scalar:
    """`len(value)`."""
    if isinstance(value, tuple | LocalArray):
        return w.constant(len(value) if isinstance(value, tuple) else value.size)
    if isinstance(value, TensorArg) and value.rank:
        return Scalar(v.INT, w.length(value, 0))
    raise needs_tensor(w, value, "has no length")


def needs_tensor(w: Writer, value: Value, what: str) -> NeedsTensor:
    """The error for a value that is used as a tensor and is not one."""
    advice = "use a tuple, a list of numbers, or a tensor that is passed whole or captured"
    return NeedsTensor(value, w.error(f"{v.describe(value)} {what}", advice))


def items(w: Writer, value: Value) -> tuple[Value, ...]:
    """All the items of a tuple or a local array."""
    if isinstance(value, LocalArray):
        return tuple(load(w, value, w.constant(k)) for k in range(value.size))
    if not isinstance(value, tuple):
        raise w.error(
            f"a tuple or a list is needed here, not {v.describe(value)}",
            "only those have a fixed number of items: go through a tensor in a `for` loop",
        )
    return value


def load(w: Writer, value: Value, index: Value) -> Value:
    """`value[index]`."""
    if isinstance(value, tuple):
        return _item(w, value, index)
    if isinstance(value, LocalArray):
        return element(w, value, checked_position(w, value, index))
    if not isinstance(value, TensorArg):
        raise needs_tensor(w, value, "cannot be indexed")
    position, target = _offset(w, value, index), w.variable(value.dtype)
    w.code.append(s.Load(target, value.table, position))
    return Scalar(ScalarType(value.dtype), target)


def element(w: Writer, array: LocalArray, position: s.Operand) -> Scalar:
    """Reads an element of a local array."""
    type_ = element_type(w, array)
    target = w.variable(type_.dtype)
    w.code.append(s.Load(target, _local(w, array), position))
    return Scalar(type_, target)


def checked_position(w: Writer, value: LocalArray | tuple[Value, ...], index: Value) -> s.Operand:
    """The bounds-checked, non-negative position for `index`."""
    size = value.size if isinstance(value, LocalArray) else len(value)
    given = integer(w, index, "an index")
    if isinstance(given, s.Literal) and not -size <= (known := given.value.item()) < size:
        advice = f"it has {size} item{'s' * (size != 1)}, counted from 0"
        raise w.error(f"index {known} is out of range for {v.describe(value)}", advice)
    return _checked(w, given, int64(size), (0, size))


def store(w: Writer, array: LocalArray, position: s.Operand, value: Value) -> None:
    """Writes an element. The array's type widens to hold it."""
    x = w.as_scalar(value)
    _widen(w, array, x.type)
    local = _local(w, array)
    w.code.append(s.Store(local, position, w.operand(x, local.dtype)))


def allocate(
    w: Writer, site: Hashable, owner: object, pattern: Sequence[Value], times: int
) -> LocalArray:
    """Allocates and fills the local array `[*pattern] * times`."""
    if any(isinstance(item, LocalArray | tuple) for item in pattern):
        raise w.error("a list holds only numbers", "use one flat list, as in `a[i * n + j]`")
    array = LocalArray(site, len(pattern) * times, owner)
    xs = [w.as_scalar(item) for item in pattern]
    if array.size <= 0:
        raise w.error("a list cannot be empty or grow", "give it its size: `[0.0] * 8`")
    total = array.size + sum(item.size for item in w.inference.locals.values())
    if total > _MAX_ELEMENTS:
        error = w.error(
            f"this makes {total} elements in lists, and a kernel can have {_MAX_ELEMENTS}",
            "use smaller lists, or read from a tensor",
        )
        if array.size > _MAX_ELEMENTS:
            raise error
        w.inference.deferred_errors.append(error)
    type_ = v.join_all(xs)
    w.inference.assumed.setdefault(site, type_)
    _widen(w, array, type_)
    if times == 1 or array.size <= _MAX_UNROLLED_STORES:
        for k, x in enumerate(xs * times):
            store(w, array, int64(k), x)
        return array
    counter, label, body = w.variable(I64), w.next_number(), list[s.Statement]()
    with w.inserting_into(body):
        for x in xs:
            store(w, array, counter, x)
            body.append(s.Let(counter, "add", (counter, int64(1))))
        body.append(s.If(w.let("equal", BOOL, counter, int64(array.size)), (s.Exit(label),)))
    w.code += [s.Let(counter, "cast", (int64(0),)), s.Block(label, (s.Loop(tuple(body)),))]
    return array


def element_type(w: Writer, array: LocalArray) -> ScalarType:
    """The annotated element type, or else the join of the types that are stored."""
    assumed = w.inference.assumed
    type_ = assumed.get((array.site, "declared"), assumed[array.site])
    assert isinstance(type_, ScalarType)
    return type_


def declare(w: Writer, array: LocalArray, type_: ScalarType) -> None:
    """Fixes the element type, from an annotation."""
    if w.inference.widen((array.site, "declared"), type_) != type_:
        raise w.error("this list is annotated with two types", "make the annotations agree")


def _widen(w: Writer, array: LocalArray, stored: Type) -> None:
    if (array.site, "declared") in w.inference.assumed:
        assert isinstance(stored, ScalarType)
        if is_float(stored.dtype) and not is_float(element_type(w, array).dtype):
            what = f"{v.describe(stored)} goes into a list of {element_type(w, array).dtype}"
            raise w.error(what, "convert it first, as in `int(x)`")
    elif isinstance(type_ := w.inference.widen(array.site, stored), Conflict):
        raise w.error(f"an element of this list is {type_.what}", type_.advice)


def _local(w: Writer, array: LocalArray) -> s.Local:
    new = s.Local(len(w.inference.locals), element_type(w, array).dtype, array.size)
    return w.inference.locals.setdefault(array.site, new)


def _item(w: Writer, values: tuple[Value, ...], index: Value) -> Value:
    """Indexes a tuple. An index that is not a constant becomes a chain of selects."""
    position = checked_position(w, values, index)
    if isinstance(position, s.Literal):
        return values[int(position.value.item())]
    xs = [value for value in values if isinstance(value, Scalar)]
    if len(xs) != len(values) or not 0 < len(xs) <= _MAX_SELECTS:
        raise w.error(
            f"only a tuple of 1 to {_MAX_SELECTS} numbers takes an index that is not a constant",
            "loop over the tuple itself, or capture a NumPy array in its place",
        )
    # A constant must go straight to the type of the result, or it would be rounded twice.
    type_ = v.join_all(xs)
    if isinstance(type_, ScalarType):
        xs = [Scalar(type_, w.operand(x, type_.dtype)) for x in xs]
    result = xs[0]
    for k, x in enumerate(xs[1:], 1):
        result = select(w, Scalar(v.BOOLEAN, w.let("equal", BOOL, position, int64(k))), x, result)
    return result


def _offset(w: Writer, tensor: TensorArg, index: Value) -> s.Operand:
    """The bounds-checked row-major offset of a tensor's element."""
    indices = index if isinstance(index, tuple) else (index,)
    if len(indices) != tensor.rank:
        raise w.error(
            f"a tensor of rank {tensor.rank} takes as many indices, not {len(indices)}",
            "read one element at a time, as in `t[i, j]`",
        )
    offset: s.Operand = int64(0)
    for axis, item in enumerate(indices):
        size = w.length(tensor, axis)
        position = _checked(w, integer(w, item, "an index"), size, (axis, tensor.table))
        if axis:
            position = w.let("add", I64, w.let("multiply", I64, offset, size), position)
        offset = position
    return offset


def _checked(w: Writer, index: s.Operand, size: s.Operand, bounds: object) -> s.Operand:
    """`index`, wrapped if negative, with a run-time check unless it is provably in range."""
    below = w.upper_bounds.get(index)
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
    unsigned = (w.cast(Scalar(v.INT, x), U64) for x in (size, position))
    failure = s.Fail(w.reason(bounds=bounds), index)
    w.code.append(s.If(w.let("less_equal", BOOL, *unsigned), (failure,)))
    return position
