"""The expression DAG that tensor operations build, with a constructor for each primitive.

`freeze` flattens it into a `Graph`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.casting import Array, check_cast
from gpudsl.base.dtypes import BOOL, I64, DType, as_dtype, complex_dtype, is_complex, real_dtype
from gpudsl.base.errors import InvalidShape
from gpudsl.base.location import caller
from gpudsl.graph.graph import Operation, Shape, TensorType, bodies_of
from gpudsl.graph.primitives import (
    Assemble,
    Broadcast,
    Call,
    CheckIndex,
    Combine,
    Constant,
    Control,
    Gather,
    Iota,
    Map,
    Monoid,
    Reduce,
    Region,
    Reshape,
    Result,
    Run,
    Scan,
    Scatter,
    Slice,
    Sort,
    Transpose,
    Window,
)
from gpudsl.graph.scalar_ir import Program
from gpudsl.graph.scalar_ops import COMPLEX_OPS, needs_reals

MAX_RANK = 64  # NumPy's, since every result becomes a NumPy array.
MAX_BYTES = 2**63 - 1

_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
# Most steps share these, which makes graphs smaller and quicker to compare.
_map, _RESHAPE, _BROADCAST = cache(Map), Reshape(), Broadcast()
_COMPLEX = Map("complex")

next_serial = itertools.count().__next__  # A node that is built later has a higher one.


class Source:
    """Where a leaf's elements come from. `dtype` is how they are stored."""

    __slots__ = ("__weakref__", "dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype


class Exportable(Source):
    """Elements that another library can take through DLPack."""

    __slots__ = ()

    def dlpack_device(self) -> tuple[int, int]:
        """DLPack's type and number of the device on which they are offered."""
        raise NotImplementedError

    def shared(self) -> Any | None:
        """An object that exports their own memory, which is then never overwritten, or None."""
        raise NotImplementedError

    def to_host(self) -> Array:
        """A copy."""
        raise NotImplementedError


class HostData(Source):
    """An array that nobody changes. A device copies it the first time it is needed there."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array


class Placeholder(Source):
    """An argument of a function that is being traced: a buffer, or else a run-time scalar."""

    __slots__ = ("is_scalar",)

    def __init__(self, shape: Shape, dtype: DType, *, is_scalar: bool = False) -> None:
        super().__init__(shape, dtype)
        self.is_scalar = is_scalar


class Site(NamedTuple):
    """The user's line that built a loop or a branch, and those of the steps in each body."""

    where: str | None
    bodies: Sequence[Sequence[Line]]


Line: TypeAlias = Site | str | None


def line_of(line: Line) -> str | None:
    """The user's line for a step, without those of its bodies."""
    return line.where if isinstance(line, Site) else line


def line_at(lines: Sequence[Line], path: Sequence[int]) -> str | None:
    """The user's line for the step at `path`, given those of a graph's steps."""
    line = lines[path[0]] if path and path[0] in range(len(lines)) else None
    if not isinstance(line, Site):
        return line
    is_inside = len(path) > 2 and path[1] in range(len(line.bodies))
    return (line_at(line.bodies[path[1]], path[2:]) if is_inside else None) or line.where


class Node:
    """A leaf, or a primitive applied to nodes. Never changed, and compared by identity.

    A leaf's dtype is wider than its source's when the data was packed.
    """

    __slots__ = ("depth", "dtype", "op", "operands", "serial", "shape", "where")
    shape: Shape
    dtype: DType

    def __init__(
        self, op: Operation | Source, operands: tuple[Node, ...], shape: Shape, dtype: DType
    ) -> None:
        # An operand with that very shape and dtype has been checked.
        if not (operands and operands[-1].shape is shape and operands[-1].dtype is dtype):
            check_size(shape, dtype)
        self.op = op
        self.operands = operands
        self.shape = shape
        self.dtype = dtype
        self.where: Line = caller()
        self.serial = next_serial()
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        self.depth: int = depth + 1

    def __reduce__(self) -> tuple[Any, ...]:
        """As a flat list, since pickle would recurse once for each step of a chain."""
        nodes, seen = [self], {self}
        for user in nodes:
            new = [x for x in dict.fromkeys(user.operands) if x not in seen]
            nodes += new
            seen.update(new)
        place = {x: k for k, x in enumerate(sorted(nodes, key=lambda x: x.serial))}
        rows = [(x.op, [place[y] for y in x.operands], x.shape, x.dtype, x.where) for x in place]
        return _relinked, (rows,)


def _relinked(rows: list[Any]) -> Node:
    nodes: list[Node] = []
    for op, operands, shape, dtype, where in rows:
        nodes.append(Node(op, tuple(nodes[k] for k in operands), shape, as_dtype(dtype)))
        nodes[-1].where = where
    return nodes[-1]


def check_size(shape: Shape, dtype: DType) -> None:
    """Refuses a shape whose offsets would not fit 64 bits."""
    if len(shape) > MAX_RANK:
        raise InvalidShape(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise InvalidShape(f"the size of shape {shape} of {dtype} overflows 64 bits")


def leaf(source: Source, dtype: DType | None = None) -> Node:
    """The elements of `source`, seen as `dtype`."""
    return Node(source, (), source.shape, source.dtype if dtype is None else dtype)


def result(source: Source, dtype: DType) -> Node:
    """Like `leaf`, for the output of a graph. Its size has been checked, and no line built it."""
    x = Node.__new__(Node)
    x.op, x.operands, x.shape, x.dtype = source, (), source.shape, dtype
    x.where, x.serial, x.depth = None, next_serial(), 1
    return x


def constant(value: np.generic | Array) -> Node:
    """A scalar."""
    return Node(Constant(value.tobytes()), (), (), value.dtype)


def full(value: float, shape: Shape, dtype: DType) -> Node:
    """A tensor whose elements are all `value`."""
    return broadcast(constant(np.array(value, dtype)), shape)


def cast(x: Node, dtype: DType) -> Node:
    """`x` converted to `dtype`."""
    if x.dtype == dtype:
        return x
    check_cast(x.dtype, dtype)
    if is_complex(dtype) and x.op == _COMPLEX:  # So a Python number needs no complex128.
        return from_parts(*(cast(part, real_dtype(dtype)) for part in x.operands))
    return Node(_map("cast"), (x,), x.shape, dtype)


def from_parts(real: Node, imag: Node) -> Node:
    """The complex numbers with these parts, which are both float32 or both float64."""
    return elementwise("complex", [real, imag], complex_dtype(real.dtype))


def real(x: Node) -> Node:
    """The real part of any number."""
    return _part("real", x) if is_complex(x.dtype) else x


def imag(x: Node) -> Node:
    """The imaginary part of any number."""
    return _part("imag", x) if is_complex(x.dtype) else full(0, x.shape, x.dtype)


def _part(name: str, x: Node) -> Node:
    return Node(_map(name), (x,), x.shape, real_dtype(x.dtype))


def conj(x: Node) -> Node:
    """The complex conjugate of any number."""
    return from_parts(real(x), apply("negative", imag(x))) if is_complex(x.dtype) else x


def scaled(name: str, a: Node, b: Node) -> Node | None:
    """A complex number times or over a real one, by parts as in C99. None for any other pair."""
    if is_complex(a.dtype) and not is_complex(b.dtype):
        return from_parts(apply(name, real(a), b), apply(name, imag(a), b))
    is_reflected = name == "multiply" and is_complex(b.dtype) and not is_complex(a.dtype)
    return scaled(name, b, a) if is_reflected else None


def check_real(name: str, *xs: Node) -> None:
    """Refuses complex operands, for which the operation `name` has no meaning."""
    for x in xs:
        if x.dtype.kind == "c":
            raise needs_reals(name, x.dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    """The bits of `x` as another type of the same width."""
    return Node(Map("bitcast"), (x,), x.shape, dtype)


def elementwise(name: str, operands: Sequence[Node], dtype: DType) -> Node:
    """A scalar operation over operands that broadcast together."""
    if name not in COMPLEX_OPS:
        check_real(name, operands[0])
    shape = common_shape(name, [x.shape for x in operands])
    broadcasts = tuple(broadcast(x, shape) if x.shape else x for x in operands)
    return Node(_map(name), broadcasts, shape, dtype)


def apply(name: str, *operands: Node | float) -> Node:
    """`elementwise` with no promotion, for passes. Numbers take the dtype of the last node."""
    dtype = [x.dtype for x in operands if isinstance(x, Node)][-1]
    nodes = [x if isinstance(x, Node) else constant(np.array(x, dtype)) for x in operands]
    dtype = real_dtype(dtype) if name == "abs" else dtype
    return elementwise(name, nodes, BOOL if name in _COMPARISONS else dtype)


def common_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result = max(shapes, key=len, default=())
    for shape in shapes:
        if shape and shape != result:
            padded = (1,) * (len(result) - len(shape)) + shape
            if any(a != b and 1 not in (a, b) for a, b in zip(padded, result, strict=True)):
                listed = " and ".join(map(str, shapes))
                raise InvalidShape(f"{name}: shapes {listed} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in zip(padded, result, strict=True))
    return result


def broadcast(x: Node, shape: Shape) -> Node:
    """`x` repeated to `shape`, which it is known to broadcast to."""
    if x.shape == shape:
        return x
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else Node(_BROADCAST, (x,), shape, x.dtype)


def reshape(x: Node, shape: Shape) -> Node:
    """`x` with another shape of the same size."""
    if x.shape != shape and isinstance(x.op, Reshape):
        (x,) = x.operands
    return x if x.shape == shape else Node(_RESHAPE, (x,), shape, x.dtype)


def transpose(x: Node, axes: tuple[int, ...]) -> Node:
    """`x` with its axes in the order given."""
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Node(Transpose(axes), (x,), shape, x.dtype)


def take_ranges(x: Node, ranges: Sequence[range]) -> Node:
    """The elements of `x` at one in-bounds range of positions for each axis."""
    shape, place = tuple(map(len, ranges)), _slice(ranges)
    if shape == x.shape and all(step == 1 for step in place.steps):
        return x
    return Node(place, (x,), shape, x.dtype)


def _slice(ranges: Sequence[range]) -> Slice:
    starts = tuple(x.start if x else 0 for x in ranges)
    return Slice(starts, tuple(x.step if len(x) > 1 else 1 for x in ranges))


def along(shape: Shape, axis: int, positions: range) -> list[range]:
    """The ranges for `positions` of one axis, and all of the others."""
    return [positions if k == axis else range(size) for k, size in enumerate(shape)]


def iota(length: int) -> Node:
    """0 up to `length`, as int64."""
    return Node(Iota(), (), (length,), I64)


def window(x: Node, axis: int, length: int) -> Node:
    """Sliding windows of `length` along `axis`, which is at least that long, on a new last axis."""
    shape = tuple(size - length + 1 if k == axis else size for k, size in enumerate(x.shape))
    return Node(Window(axis), (x,), (*shape, length), x.dtype)


def assemble(shape: Shape, parts: Sequence[tuple[Node, Sequence[range]]]) -> Node:
    """Parts of one dtype, each at its in-bounds ranges. They cover `shape`, and later ones win."""
    kept = [(x, _slice(ranges)) for x, ranges in parts if 0 not in x.shape]
    if not kept:
        return reshape(parts[0][0], shape)
    nodes, places = zip(*kept, strict=True)
    if nodes[-1].shape == shape and len(nodes) == 1 and -1 not in places[-1].steps:
        return nodes[-1]  # type: ignore[no-any-return]
    return Node(Assemble(places), nodes, shape, nodes[0].dtype)


def concatenate(xs: Sequence[Node], axis: int) -> Node:
    """`xs` joined along `axis`. They have one dtype, and agree on the other axes."""
    ends = list(itertools.accumulate((x.shape[axis] for x in xs), initial=0))
    places = (along(xs[0].shape, axis, range(*pair)) for pair in itertools.pairwise(ends))
    shape = tuple(ends[-1] if k == axis else size for k, size in enumerate(xs[0].shape))
    return assemble(shape, list(zip(xs, places, strict=True)))


def check_index(indices: Node, axis: int, length: int, *, wraps: bool = True) -> Node:
    """Integers as positions on an axis. The graph fails when it runs if one is out of range."""
    return Node(CheckIndex(axis, length, wraps), (indices,), indices.shape, I64)


def gather(x: Node, positions: Node, axis: int) -> Node:
    """`x` at int64 `positions` of `axis`, which is not empty unless the result is."""
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return Node(Gather(axis), (x, positions), shape, x.dtype)


def scatter(
    combine: Combine, x: Node, positions: Node, updates: Node, *, ascending: bool = False
) -> Node:
    """The matrix `x`, with the rows of `updates` combined into it at int64 `positions`.

    Only `set` takes half floats, and bools have no `sum` or `prod`.
    """
    if combine in ("min", "max"):
        check_real(combine, x)
    return Node(Scatter(combine, ascending), (x, positions, updates), x.shape, x.dtype)


def gather_along(x: Node, positions: Node, axis: int) -> Node:
    """`take_along_axis`, for int64 `positions` that are in range and have the other axes of `x`."""
    if len(x.shape) == 1:
        return gather(x, positions, 0)
    size, stride = math.prod(x.shape), math.prod(x.shape[axis + 1 :])
    starts = take_ranges(
        reshape(iota(size), x.shape), along(x.shape, axis, range(x.shape[axis])[:1])
    )
    return gather(
        reshape(x, (size,)), apply("add", starts, apply("multiply", positions, stride)), 0
    )


def argsort(x: Node, axis: int) -> Node:
    """The positions that sort `axis` of `x`. Complex numbers go by their real parts first."""
    if is_complex(x.dtype):
        minor = argsort(imag(x), axis)
        major = apply("where", apply("not_equal", x, x), math.nan, real(x))
        return gather_along(minor, argsort(gather_along(major, minor, axis), axis), axis)
    order = (*(k for k in range(len(x.shape)) if k != axis), axis)
    rows = transpose(x, order)
    return transpose(
        Node(Sort(), (rows,), rows.shape, I64), tuple(map(order.index, range(len(order))))
    )


def scan(monoid: Monoid, x: Node, axis: int) -> Node:
    """The inclusive scan along `axis`. Half floats have none, and bools no `sum` or `prod`."""
    return Node(Scan(monoid, axis), (x,), x.shape, x.dtype)


def run(
    program: Program, shape: Shape, arguments: Sequence[Node], tables: Sequence[Node] = ()
) -> list[Node]:
    """The results of `program` for each element of `shape`, which its `arguments` broadcast to."""
    check_real(f"the kernel {program.functions[0].name}", *arguments, *tables)
    broadcasts = [broadcast(x, shape) if x.shape else x for x in arguments]
    owner = Node(Run(program), (*broadcasts, *tables), shape, BOOL)
    return results_of(owner, [(shape, dtype) for dtype in program.functions[0].results])


def control(
    op: Control | Region, operands: Sequence[Node], lines: Sequence[Sequence[Line]]
) -> list[Node]:
    """The values of a loop, a branch or a region. `lines` has those of each body's steps."""
    owner = Node(op, tuple(operands), (), BOOL)
    owner.where = Site(caller(), lines)
    return results_of(owner, bodies_of(op)[0].output_types)


def call(op: Call, operands: Sequence[Node]) -> list[Node]:
    """The results of a call."""
    types = op.body.output_types
    if len(types) == 1:
        return [Node(op, tuple(operands), *types[0])]
    return results_of(Node(op, tuple(operands), (), BOOL), types)


def results_of(owner: Node, types: Sequence[TensorType]) -> list[Node]:
    """The values of an operation that has several."""
    return [Node(Result(index), (owner,), *found) for index, found in enumerate(types)]


def reduce(monoid: Monoid, x: Node, axes: tuple[int, ...]) -> Node:
    """`x` reduced over ascending `axes`, which stay with length 1."""
    if monoid not in ("sum", "prod"):
        check_real(monoid, x)
        if any(x.shape[axis] == 0 for axis in axes):
            raise InvalidShape(
                f"{monoid}: an empty axis has no {monoid}, shape {x.shape}, axes {axes}"
            )
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node(Reduce(monoid, axes), (x,), shape, I64 if monoid.startswith("arg") else x.dtype)
