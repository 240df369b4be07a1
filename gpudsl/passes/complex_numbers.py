"""Complex legalisation: splits each complex value into its real and imaginary parts.

    %1: complex64[n] = multiply %z %z    ->    %1: float32[n] = %re * %re - %im * %im
                                               %2: float32[n] = %re * %im + %im * %re

The parts are ordinary values, so they fuse, and a loop carries two. Only the graph's inputs and
outputs stay interleaved, as they are in NumPy. A product of matrices becomes four. Any other call
becomes a *planar* one, with two operands or results in place of each complex one.
"""

import itertools
import math
from collections.abc import Callable, Sequence, Set
from functools import lru_cache, partial
from typing import Any

from gpudsl.base.dtypes import BOOL, COMPLEX, DType, complex_dtype, is_complex, real_dtype
from gpudsl.graph import composites, node
from gpudsl.graph import primitives as p
from gpudsl.graph.expressions import Expr, concatenate, full, where
from gpudsl.graph.graph import Graph, Step, TensorType, bodies_of, is_multi_result, with_bodies
from gpudsl.graph.node import Node
from gpudsl.graph.rewrite import Rewriter, Rule, rewrite
from gpudsl.passes import tree_reduction
from gpudsl.passes.complex_functions import FUNCTIONS, Pair, multiply

PLANAR = "_planar "  # Starts the name of a call that has been split.

_BILINEAR = ("matmul", "convolution", "transposed_convolution")
_FAN_IN = 4  # Of the trees that multiply.
_EVERY = frozenset(COMPLEX)


def has_complex(graph: Graph, dtypes: Set[DType] = _EVERY) -> bool:
    """Whether any step of `graph`, or of a body in it, gives one of these complex types."""
    return not graph.dtypes.isdisjoint(dtypes)


def without_complex(graph: Graph) -> Graph:
    """`graph` in real numbers. A complex input or output is a vector of twice as many reals."""
    return _split(graph, _EVERY, _deinterleaved, _interleaved)


def with_parts(graph: Graph, dtypes: Set[DType] = _EVERY) -> Graph:
    """`graph`, in which only the inputs and the outputs still have these complex types."""
    return _split(graph, frozenset(dtypes), _parts_of_input, node.from_parts)


def _split(
    graph: Graph,
    dtypes: frozenset[DType],
    read: Callable[[Rewriter, Step], Sequence[int]],
    joined: Callable[[Node, Node], Node],
) -> Graph:
    def read_input(rewriter: Rewriter, step: Step) -> Sequence[int] | None:
        return tuple(read(rewriter, step)) if step.dtype in dtypes else None

    def join(rewriter: Rewriter, outputs: list[Any]) -> list[int]:
        return [
            x if isinstance(x, int) else rewriter.expand(lambda *xs: [joined(*xs)], *x)[0]
            for x in outputs
        ]

    if not has_complex(graph, dtypes):
        return graph
    return rewrite(graph, [Rule(p.Input, read_input), *_Splitter(dtypes).rules()], join)


def _parts_of_input(rewriter: Rewriter, step: Step) -> list[int]:
    return rewriter.expand(lambda z: [node.real(z), node.imag(z)], rewriter.keep(step))


def _deinterleaved(rewriter: Rewriter, step: Step) -> list[int]:
    both = rewriter.add(step.op, (), (2 * math.prod(step.shape),), real_dtype(step.dtype))
    return rewriter.expand(partial(deinterleaved, shape=step.shape), both)


def deinterleaved(both: Node, shape: tuple[int, ...]) -> list[Node]:
    """The parts, each of this `shape`, of the complex numbers whose reals are the vector `both`."""
    return [Expr(both)[first::2].reshape(*shape).node for first in (0, 1)]


def _interleaved(re: Node, im: Node) -> Node:
    size, lengths = 2 * math.prod(re.shape), [n for n in re.shape if n != 1]
    if not size:
        return node.full(0, (0,), re.dtype)
    return concatenate([Expr(x).reshape(*lengths, 1) for x in (re, im)], -1).reshape(size).node


def _flat(values: Sequence[Any]) -> list[int]:
    """Positions, with two in place of each pair."""
    return [part for x in values for part in ((x,) if isinstance(x, int) else x)]


class _Splitter:
    """The rules. A value of one of the `dtypes` is replaced by a tuple of two positions."""

    def __init__(self, dtypes: frozenset[DType], operands: Sequence[TensorType] = ()) -> None:
        self.dtypes = dtypes
        self.inputs = list(itertools.accumulate(map(self.width, operands), initial=0))

    def width(self, of: TensorType) -> int:
        return 1 + (of[1] in self.dtypes)

    def rules(self) -> list[Rule]:
        return [Rule(p.Control | p.Call, self.with_bodies), Rule(object, self.split)]

    def body_rules(self) -> list[Rule]:
        return [Rule(p.Input, self.input), *self.rules()]

    def input(self, rewriter: Rewriter, step: Step) -> Any:
        assert isinstance(step.op, p.Input)
        first = self.inputs[step.op.index]
        if step.dtype not in self.dtypes:
            return rewriter.keep(step._replace(op=p.Input(first)))
        part = step.shape, real_dtype(step.dtype)
        return tuple(rewriter.add(p.Input(first + k), (), *part) for k in (0, 1))

    def with_bodies(self, rewriter: Rewriter, step: Step) -> Any:
        op, old = step.op, rewriter.source.steps[rewriter.position]
        types, bodies = tuple(rewriter.source.steps[x].type for x in old.operands), bodies_of(op)
        is_touched = any(has_complex(body, self.dtypes) for body in bodies)
        if not is_touched and all(isinstance(x, int) for x in step.operands):
            return rewriter.keep(step._replace(op=_untouched(rewriter, op)))
        if isinstance(op, p.Call):
            if op.name in (*_BILINEAR, "barrier") and step.dtype in self.dtypes:
                return self.split(rewriter, step)
            op = _planar(op, types, self.dtypes)
        else:
            rules = _Splitter(self.dtypes, types).body_rules()
            op = with_bodies(op, [rewriter.body(k, rules, _flatten) for k in range(len(bodies))])
        results, operands = bodies_of(op)[0].output_types, _flat(step.operands)
        if is_multi_result(op):
            owner = rewriter.add(op, operands, (), BOOL)
            parts = iter([rewriter.add(p.Result(k), [owner], *x) for k, x in enumerate(results)])
        else:
            parts = iter([rewriter.add(op, operands, *results[0])])
        values = [
            (next(parts), next(parts)) if dtype in self.dtypes else next(parts)
            for _, dtype in bodies[0].output_types
        ]
        return values if is_multi_result(step.op) else values[0]

    def split(self, rewriter: Rewriter, step: Step) -> Any:
        widths = [1 if isinstance(x, int) else 2 for x in step.operands]
        if step.dtype not in self.dtypes and 2 not in widths:
            return None

        def parts(*nodes: Node) -> list[Node]:
            rest = map(Expr, nodes)
            xs = [next(rest) if width == 1 else Pair(next(rest), next(rest)) for width in widths]
            found = _in_parts(step, xs)
            ys = [
                y.broadcast(*step.shape).node for y in (found if type(found) is Pair else [found])
            ]
            return [node.from_parts(*ys)] if len(ys) > self.width(step.type) else ys

        positions = rewriter.expand(parts, *_flat(step.operands))
        return tuple(positions) if len(positions) == 2 else positions[0]


def _untouched(rewriter: Rewriter, op: Any) -> Any:
    return with_bodies(op, [rewriter.body(k, []) for k in range(len(bodies_of(op)))])


def _flatten(_: Rewriter, outputs: list[Any]) -> list[int]:
    return _flat(outputs)


def reinstantiated(op: p.Call, operands: Sequence[TensorType]) -> p.Call:
    """The call of a composite, which may be planar, for real operands of other types."""
    name = op.name.removeprefix(PLANAR)
    if name != op.name and len(operands) % 2 == 0:  # The others take one real, such as `rfft`.
        operands = [(shape, complex_dtype(dtype)) for shape, dtype in operands[::2]]
    call = composites.instantiate(name, tuple(operands), op.attributes)
    return call if name == op.name else _planar(call, tuple(operands), _EVERY)


@lru_cache(maxsize=512)
def _planar(op: p.Call, operands: tuple[TensorType, ...], dtypes: frozenset[DType]) -> p.Call:
    body = rewrite(op.body, _Splitter(dtypes, operands).body_rules(), _flatten)
    return p.Call(PLANAR + op.name.removeprefix(PLANAR), body, op.attributes)


def _in_parts(step: Step, xs: list[Any]) -> Any:
    """The parts of a step, or its one real value. Its split operands are pairs."""
    op, _, shape, dtype = step
    match op:
        case p.Constant():
            value: Any = op.value(dtype)
            return Pair(*(Expr(node.constant(part)) for part in (value.real, value.imag)))
        case p.Map("cast"):
            return _cast(xs[0], dtype)
        case p.Map(name):
            return FUNCTIONS[name](*xs)
        case p.Call("barrier"):
            after = xs[1][0] if type(xs[1]) is Pair else xs[1]
            return Pair(*(Expr(composites.call("barrier", x.node, after.node)[0]) for x in xs[0]))
        case p.Call(name, _, attributes):
            (a, b), (c, d) = xs

            def product(x: Expr, y: Expr) -> Expr:
                return Expr(composites.call(name, x.node, y.node, **dict(attributes))[0])

            return Pair(product(a, c) - product(b, d), product(a, d) + product(b, c))
        case p.Reduce("prod", axes):
            return _product(xs[0], axes)
        case p.Scan("prod", axis):
            return _along(partial(tree_reduction.scan, _multiply, group=_FAN_IN), xs[0], axis)
        case p.Scatter("prod"):
            return _scattered_product(*xs)

    def linear(k: int) -> Expr:
        operands = tuple((x[k] if type(x) is Pair else x).node for x in xs)
        return Expr(Node(op, operands, shape, real_dtype(dtype)))

    return Pair(linear(0), linear(1))


def _cast(x: Pair | Expr, dtype: DType) -> Pair | Expr:
    re, im = x if isinstance(x, Pair) else (x.real, x.imag if is_complex(x.dtype) else None)
    if im is None:
        return Pair(re.astype(real_dtype(dtype)), full(0, (), real_dtype(dtype)))
    if dtype == BOOL:
        return re.astype(BOOL) | im.astype(BOOL)
    return Pair(re.astype(real_dtype(dtype)), im.astype(real_dtype(dtype)))


def _multiply(a: tree_reduction.Values, b: tree_reduction.Values) -> tree_reduction.Values:
    return tuple(x.node for x in multiply(Pair(*map(Expr, a)), Pair(*map(Expr, b))))


def _along(f: Callable[..., tree_reduction.Values], z: Pair, axis: int) -> Pair:
    """Applies `f`, which works along the middle one of three axes, along `axis`."""
    before, length, after = z.re.shape[:axis], z.re.shape[axis], z.re.shape[axis + 1 :]
    ys = f(tuple(x.reshape(math.prod(before), length, math.prod(after)).node for x in z))
    return Pair(*(Expr(y).reshape(*before, y.shape[1], *after) for y in ys))


def _product(z: Pair, axes: Sequence[int]) -> Pair:
    if 0 in z.re.shape:
        return Pair(z.re.like(1), z.re.like(0))
    for axis in axes:
        z = _along(partial(tree_reduction.reduce, _multiply, group=_FAN_IN), z, axis)
    return z


def _scattered_product(z: Pair, positions: Expr, updates: Pair) -> Pair:
    """Sorts the updates by row. The last result of a segmented scan in each row is then set."""
    if 0 in (*z.re.shape, *positions.shape):
        return z
    order = node.argsort(positions.node, 0)
    rows, *factors = (Expr(node.gather(x.node, order, 0)) for x in (positions, *updates))

    def combine(first: tree_reduction.Values, then: tree_reduction.Values) -> tree_reduction.Values:
        is_same, products = Expr(first[0]) == Expr(then[0]), _multiply(first[1:], then[1:])
        pairs = zip(products, then[1:], strict=True)
        return then[0], *(where(is_same, Expr(x), Expr(y)).node for x, y in pairs)

    terms = rows[None, :, None].node, *(x[None].node for x in factors)
    _, *totals = tree_reduction.scan(combine, terms, _FAN_IN)
    old = Pair(*(Expr(node.gather(x.node, rows.node, 0)) for x in z))
    pairs = zip(z, multiply(old, Pair(*(Expr(x)[0] for x in totals))), strict=True)
    return Pair(*(Expr(node.scatter("set", x.node, rows.node, y.node)) for x, y in pairs))
