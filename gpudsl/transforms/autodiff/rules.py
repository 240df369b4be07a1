"""The table of derivatives: a rule for each primitive, composite and `TraceOp`."""

from collections.abc import Callable

from gpudsl.base.dtypes import accumulator
from gpudsl.graph import node
from gpudsl.graph import primitives as p
from gpudsl.graph.node import Node
from gpudsl.transforms.autodiff import factorisations, monoids
from gpudsl.transforms.autodiff.attention import attention_tangent
from gpudsl.transforms.autodiff.branches import branch_rule
from gpudsl.transforms.autodiff.kernels import kernel_rule
from gpudsl.transforms.autodiff.linearising import Active, Dual, Mode, Rule, or_zeros
from gpudsl.transforms.autodiff.loops import loop_rule
from gpudsl.transforms.autodiff.regions import checkpoint_rule, custom_rule
from gpudsl.transforms.autodiff.slopes import scalar_tangent, total
from gpudsl.transforms.ops.contractions import Contraction, Labelled, Labels, contract
from gpudsl.transforms.ops.convolutions import Convolution, Role, as_convolution, swap_channels
from gpudsl.transforms.ops.markers import Anchor, Checkpoint, CustomVJP, Layer
from gpudsl.transforms.ops.products import Product, times
from gpudsl.transforms.ops.recurrences import Recurrence, recurrence, shifted


def _from(tangent: Callable[[Active, Node], Node | None]) -> Rule:
    """The rule that computes a step's one result as before, and then `tangent(step, result)`."""

    def rule(step: Active) -> list[Dual]:
        (result,) = step.results()
        return [Dual(result, tangent(step, result))]

    return rule


def _scalar(step: Active, y: Node) -> Node | None:
    return scalar_tangent(step.op.name, y, step.primals, step.tangents)


def _linear(step: Active, y: Node) -> Node:
    """The same operation on the tangents of its float operands."""
    pairs = zip(step.primals, step.tangents, strict=True)
    operands = tuple(or_zeros(t, x) if x.dtype == y.dtype else x for x, t in pairs)
    return Node(step.op, operands, y.shape, accumulator(y.dtype))


def _first(step: Active, _: Node) -> Node | None:
    return step.tangents[0]


def _bilinear(step: Active, f: Callable[[Node, Node], Node]) -> Node | None:
    (a, b), (da, db) = step.primals, step.tangents
    return total([da and f(da, b), db and f(a, db)])


def _einsum(step: Active, y: Node, left: Labels, right: Labels, result: Labels) -> Node | None:
    return _bilinear(
        step, lambda a, b: contract(Labelled(a, left), Labelled(b, right), result, y.shape)
    )


def _matmul(step: Active, y: Node) -> Node | None:
    *batch, row, inner, column = range(len(y.shape) + 1)
    labels = (*batch, row, inner), (*batch, inner, column), (*batch, row, column)
    return attention_tangent(step, y) or _einsum(step, y, *labels)


def _convolution(step: Active, y: Node) -> Node | None:
    op = as_convolution(step.op, y.shape)
    is_transposed = op.role == Role.IMAGES
    return _bilinear(step, (lambda x, w: op.of(swap_channels(w), x)) if is_transposed else op.of)


def _softmax(step: Active, y: Node) -> Node:
    t = or_zeros(step.tangents[0], y)
    mean = node.reduce("sum", times(t, y), (len(y.shape) - 1,))
    return times(node.apply("subtract", t, mean), y)


def _reduce(step: Active, _: Node) -> Node:
    (x,), (t,) = step.primals, step.tangents
    return monoids.reduction_tangent(step.op.monoid, step.op.axes, x, or_zeros(t, x))


def _scan(step: Active, y: Node) -> Node:
    (x,), (t,) = step.primals, step.tangents
    return monoids.scan_tangent(step.op.monoid, step.op.axis, x, y, or_zeros(t, x))


def _scatter(step: Active, y: Node) -> Node | None:
    if step.op.combine in ("set", "sum"):
        return _linear(step, y)
    (x, positions, updates), (dx, _, du) = step.primals, step.tangents
    return monoids.scatter_tangent(step.op.combine, x, positions, updates, dx, du)


def _recurrence(step: Active, y: Node) -> Node | None:
    (a, _), (da, db), axis = step.primals, step.tangents, step.op.axis
    terms = total([da and times(da, shifted(y, axis, 0)), db])
    return terms and recurrence(a, terms, axis)


def _layer(step: Active, y: Node) -> Node:
    tangents = map(or_zeros, step.tangents, step.primals)
    return step.op.apply(step.op.tangent, y, *step.primals, *tangents)  # type: ignore[no-any-return]


def _top_k(step: Active) -> list[Dual]:
    values, positions = step.results()
    t = node.gather_along(
        or_zeros(step.tangents[0], values), positions, dict(step.op.attributes)["axis"]
    )
    return [Dual(values, t), Dual(positions)]


def _through_body(step: Active) -> list[Dual]:
    (body,) = step.visit.bodies
    return step.mode.linearise(body, list(map(Dual, step.primals, step.tangents)), step.useful)


RULES: dict[object, Rule] = {
    p.Map: _from(_scalar),
    **dict.fromkeys((p.Reshape, p.Broadcast, p.Transpose, p.Slice, p.Window), _from(_linear)),
    **dict.fromkeys((p.Assemble, p.Gather), _from(_linear)),
    p.Scatter: _from(_scatter),
    p.Scan: _from(_scan),
    p.Reduce: _from(_reduce),
    p.Loop: loop_rule,
    p.Branch: branch_rule,
    p.Run: kernel_rule,
    "matmul": _from(_matmul),
    "softmax": _from(_softmax),
    "attention": _through_body,
    "sort": _through_body,
    "top_k": _top_k,
    **dict.fromkeys(("convolution", "transposed_convolution"), _from(_convolution)),
    "fft": _from(_linear),
    **dict.fromkeys(("rfft", "irfft"), _through_body),
    **factorisations.RULES,
    "barrier": _from(_first),
    Product: _from(_scalar),
    Contraction: _from(
        lambda step, y: _einsum(step, y, step.op.left, step.op.right, step.op.result)
    ),
    Convolution: _from(lambda step, _: _bilinear(step, step.op.of)),
    Recurrence: _from(_recurrence),
    Layer: _from(_layer),
    Anchor: _from(_first),
    Checkpoint: checkpoint_rule,
    CustomVJP: custom_rule,
}

FORWARD, REVERSE = Mode(RULES, is_reverse=False), Mode(RULES, is_reverse=True)
