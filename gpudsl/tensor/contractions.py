"""Tensor contractions: `matmul`, `einsum`, and the products that are special cases of them."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from gpudsl.base.dtypes import BOOL, I64, accumulator, as_dtype, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import composites, node
from gpudsl.graph.node import Node
from gpudsl.tensor import reductions
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import axes_of, axis_of, integer
from gpudsl.tensor.axes import diagonal, flat, group_axes
from gpudsl.tensor.operands import cast_by_rule, cast_to_common, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

# A negative number labels an axis of `...`, counted from its end so that they broadcast.
Label: TypeAlias = str | int

_DOTS = "..."
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _matmul(name: str, a: Node, b: Node, dtype: Any = None) -> Node:
    given = f"{a.shape} @ {b.shape}"
    if not a.shape or not b.shape:
        raise InvalidShape(f"{name}: an operand has no axes, {given}: use * for scalars")
    inner = a.shape[-1]
    if inner != b.shape[max(-2, -len(b.shape))]:
        raise InvalidShape(f"{name}: inner sizes differ, {given}")
    batch = node.common_shape(f"{name} {given}, batch axes", [a.shape[:-2], b.shape[:-2]])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*batch, *rows, *columns)

    dtype = promote(a.dtype, b.dtype) if dtype is None else as_dtype(dtype)
    wide = I64 if dtype == BOOL else accumulator(dtype)
    a, b = (node.cast(cast_by_rule(name, x, dtype), wide) for x in (a, b))
    if len(b.shape) <= 2:  # With one right operand for all of them, the batch is just more rows.
        a = node.reshape(a, (math.prod(a.shape[:-1]), inner))
        b = node.reshape(b, (inner, math.prod(columns)))
    else:
        a = node.broadcast(a, (*batch, math.prod(rows), inner))
        b = node.broadcast(b, (*batch, *b.shape[-2:]))
    (product,) = composites.call("matmul", a, b)
    return node.reshape(node.cast(product, dtype), shape)


@typed(like.matmul)
def matmul(x1: Any, x2: Any, /, *, dtype: Any = None) -> AnyTensor:
    """`x1 @ x2`. Leading axes broadcast, and a vector counts as a row or a column.

    `dtype` is that of the products, their sum and the result, as in int8 by int8 to int32. Half
    floats are still summed in float32.
    """
    return Tensor(_matmul("matmul", node_of(x1), node_of(x2), dtype))


@typed(like.dot)
def dot(x1: Any, x2: Any, /) -> AnyTensor:
    """NumPy's `dot`: sums over the last axis of `x1` and the last but one (or only) of `x2`."""
    a, b = node_of(x1), node_of(x2)
    if not a.shape or not b.shape:
        return Tensor(a) * Tensor(b)
    rank = len(b.shape)
    if rank <= 2 or a.shape[-1] != b.shape[-2]:
        return Tensor(_matmul("dot", a, b))
    moved = node.transpose(b, (rank - 2, *range(rank - 2), rank - 1))
    columns = node.reshape(moved, (moved.shape[0], math.prod(moved.shape[1:])))
    return Tensor(node.reshape(_matmul("dot", a, columns), a.shape[:-1] + moved.shape[1:]))


class _Term(NamedTuple):
    """An operand or an intermediate result, with a label for each axis."""

    x: Node
    labels: Sequence[Label]

    def grouped(self, *groups: Sequence[Label]) -> Node:
        """`x` with each group of labels merged into one axis. Absent labels have length 1."""
        return group_axes(self.x, self.labels, groups)

    def arranged(self, labels: Sequence[Label]) -> Node:
        """`x` transposed to `labels`. Absent labels become axes of length 1."""
        return self.grouped(*([label] for label in labels))

    def summed(self, kept: Collection[Label]) -> _Term:
        """The term summed over the labels that are not in `kept`."""
        axes = [k for k, label in enumerate(self.labels) if label not in kept]
        total = reductions.sum(Tensor(self.x), axes, self.x.dtype) if axes else Tensor(self.x)
        return _Term(node_of(total), [label for label in self.labels if label in kept])


def _simplified(x: Node, labels: Sequence[Label]) -> _Term:
    """The term without axes of length 1, and with the diagonal of any repeated label."""
    rest = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = node.reshape(x, tuple(size for size in x.shape if size != 1))
    for later in reversed(range(len(rest))):
        if (axis := rest.index(rest[later])) != later:
            x = diagonal(x, axis, later)
            del rest[later]
    return _Term(x, rest)


def _product(a: _Term, b: _Term, kept: Collection[Label], sizes: dict[Label, int]) -> _Term:
    """`a * b`, summed over the shared labels that are not kept."""
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if not (inner and rows and columns):  # Too little reuse to gain from a tiled matmul.
        larger = max(a, b, key=lambda term: math.prod(term.x.shape))
        labels = list(dict.fromkeys([*larger.labels, *a.labels, *b.labels]))
        terms = node.elementwise("multiply", [a.arranged(labels), b.arranged(labels)], a.x.dtype)
        return _Term(terms, labels).summed(kept)
    leading, labels = [[label] for label in batch], batch + rows + columns
    left, right = a.grouped(*leading, rows, inner), b.grouped(*leading, inner, columns)
    result = _matmul("matmul", left, right)
    return _Term(node.reshape(result, tuple(sizes[label] for label in labels)), labels)


def _next_pair(
    terms: Sequence[_Term], output: Sequence[Label], sizes: dict[Label, int]
) -> tuple[int, int, set[Label]]:
    """The greedy choice of the next two terms to contract, and the labels to keep.

    It is the pair that most reduces the number of elements. Outer products go last.
    """
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))

    def size(labels: Collection[Label]) -> int:
        return math.prod(sizes[label] for label in labels)

    options = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        a, b = set(terms[i].labels), set(terms[j].labels)
        kept = {label for label in a | b if uses[label] > (label in a) + (label in b)}
        options.append((a.isdisjoint(b), size(kept) - size(a) - size(b), size(a | b), i, j, kept))
    return min(options)[-3:]


def _contract(
    name: str, xs: Sequence[Node], inputs: Sequence[Sequence[Label]], output: Sequence[Label]
) -> AnyTensor:
    """The product of `xs`, summed over each label that is not in `output`."""
    sizes: dict[Label, int] = {}
    for x, labels in zip(xs, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            known, own = sizes.get(label, 1), x.shape[labels.index(label)]
            if own != size or (known != size and 1 not in (known, size)):
                what = "a batch axis" if isinstance(label, int) and label < 0 else repr(label)
                raise InvalidShape(
                    f"{name}: {what} has lengths {known if own == size else own} and {size}, "
                    f"in shapes {', '.join(str(x.shape) for x in xs)}"
                )
            sizes[label] = known if size == 1 else size
    xs, shape = cast_to_common(xs), tuple(sizes[label] for label in output)
    dtype = xs[0].dtype
    if 0 in sizes.values():
        return Tensor(node.broadcast(node_of(0, dtype), shape))
    terms = list(map(_simplified, (node.cast(x, accumulator(dtype)) for x in xs), inputs))
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))
    terms = [term.summed([label for label in term.labels if uses[label] > 1]) for term in terms]
    while len(terms) > 1:
        i, j, kept = _next_pair(terms, output, sizes)
        terms[i] = _product(terms[i], terms[j], kept, sizes)
        del terms[j]
    return Tensor(node.cast(terms[0].arranged(output), dtype))


def _parse_text(text: str) -> tuple[list[list[Label]], list[Label] | None]:
    left, arrow, right = text.replace(" ", "").partition("->")
    terms: list[list[Label]] = []
    for term in [*left.split(","), right]:
        if not _TERM.fullmatch(term):
            raise InvalidArgument(f"einsum: {term!r} in {text!r} is not letters and one `...`")
        terms.append(re.findall(r"\.\.\.|\w", term))
    return terms[:-1], terms[-1] if arrow else None


def _parse_list(labels: Any) -> list[Label]:
    if isinstance(labels, list | tuple | range):
        parsed: list[Label] = [_DOTS if k is ... else integer("einsum: a label", k) for k in labels]
        if parsed.count(_DOTS) < 2 and all(isinstance(k, str) or k >= 0 for k in parsed):
            return parsed
    raise InvalidArgument(f"einsum: {labels!r} is not a list of labels from 0 up and one `...`")


def _expand_ellipsis(labels: Sequence[Label], hidden: int) -> list[Label]:
    """`labels` with `...` expanded to `hidden` negative labels."""
    return [k for label in labels for k in (range(-hidden, 0) if label == _DOTS else [label])]


@typed(like.einsum)
def einsum(subscripts: Any, /, *operands: Any, optimize: Any = True) -> AnyTensor:
    """NumPy's `einsum`, as in `einsum("bij,bjk->bik", a, b)` or with lists of integer labels.

    Operands are multiplied in pairs, through `matmul`, in an order that keeps the intermediates
    small, whatever `optimize` says. Half types are rounded once, at the end.
    """
    if isinstance(subscripts, str):
        written, result = _parse_text(subscripts)
    else:
        result = _parse_list(operands[-1]) if operands and len(operands) % 2 == 0 else None
        written, operands = list(map(_parse_list, operands[::2])), (subscripts, *operands[1:-1:2])
    if len(written) != len(operands):
        raise InvalidArgument(
            f"einsum: there are subscripts for {len(written)} operands, not {len(operands)}"
        )
    xs, inputs, ellipsis_rank = list(map(node_of, operands)), [], 0
    for x, labels in zip(xs, written, strict=True):
        hidden = len(x.shape) - len(labels) + (_DOTS in labels)
        if hidden < 0 or (hidden and _DOTS not in labels):
            shown = "".join(map(str, labels)) if isinstance(subscripts, str) else labels
            raise InvalidShape(f"einsum: subscripts {shown!r} do not fit shape {x.shape}")
        inputs.append(_expand_ellipsis(labels, hidden))
        ellipsis_rank = max(ellipsis_rank, hidden)
    uses = Counter(label for label in itertools.chain(*written) if label != _DOTS)
    if result is None:
        result = [_DOTS, *sorted(label for label, count in uses.items() if count == 1)]
    for label in result:
        if label != _DOTS and (label not in uses or result.count(label) > 1):
            fault = "twice" if label in uses else "and no operand has"
            raise InvalidArgument(f"einsum: the output has {label!r} {fault}")
    if ellipsis_rank and _DOTS not in result:
        raise InvalidShape(
            f"einsum: `...` stands for {ellipsis_rank} axes, so the output needs it too"
        )
    return _contract("einsum", xs, inputs, _expand_ellipsis(result, ellipsis_rank))


@typed(like.tensordot)
def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> AnyTensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`.

    `axes` may instead be a pair that lists those of each. The other axes of `x1` come first.
    """
    a, b = node_of(x1), node_of(x2)
    given = f"axes {axes} of {a.shape} and {b.shape}"
    if not (isinstance(axes, list | tuple) or getattr(axes, "ndim", None)):
        count = integer("tensordot: axes", axes)
        if not 0 <= count <= min(len(a.shape), len(b.shape)):
            raise InvalidShape(f"tensordot: cannot sum over {given}")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise InvalidArgument(f"tensordot: axes must be a count or a pair, not {axes}")
    left, right = (axes_of("tensordot", k, len(x.shape)) for k, x in zip(axes, (a, b), strict=True))
    if [a.shape[k] for k in left] != [b.shape[k] for k in right]:
        raise InvalidShape(f"tensordot: lengths differ over {given}")
    first, shared = range(len(a.shape)), dict(zip(right, left, strict=True))
    second = [shared.get(k, len(first) + k) for k in range(len(b.shape))]
    output = [label for label in (*first, *second) if label not in left]
    return _contract("tensordot", [a, b], [first, second], output)


@typed(like.vecdot)
def vecdot(x1: Any, x2: Any, /, axis: SupportsIndex = -1) -> AnyTensor:
    """The dot products of the vectors along `axis`, with `x1` conjugated. Other axes broadcast."""
    a, b = node.conj(node_of(x1)), node_of(x2)
    left, right = (axis_of("vecdot", axis, len(x.shape)) for x in (a, b))
    if a.shape[left] != b.shape[right]:
        raise InvalidShape(f"vecdot: lengths differ on axis {axis} of {a.shape} and {b.shape}")
    first, second = (list(range(1 - len(x.shape), 0)) for x in (a, b))
    inputs = [*first[:left], 0, *first[left:]], [*second[:right], 0, *second[right:]]
    return _contract("vecdot", [a, b], inputs, max(first, second, key=len))


@typed(like.outer)
def outer(x1: Any, x2: Any, /) -> AnyTensor:
    """The outer product of `x1` and `x2`, both flattened."""
    return _contract("outer", [flat(node_of(x1)), flat(node_of(x2))], ["i", "j"], "ij")
