"""The derivative of each scalar operation, for tensors and for `@kernel` functions alike.

A row has a function for each operand, from that operand's tangent `t`, the result `y` and the
operands, to its term in the tangent of the result. Each is linear in `t`. None is a slope of 0.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from gpudsl.base.dtypes import accumulator, is_complex, is_half
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.tensor import elementwise as e
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.operands import converted
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms.dependence import PIECEWISE_CONSTANT
from gpudsl.transforms.facts import uniform
from gpudsl.transforms.ops.products import product

Slope: TypeAlias = Callable[..., Any] | None


def _product(name: str, a: AnyTensor, b: Any) -> AnyTensor:
    return Tensor(product(name, a._node, converted(b, a.dtype)))


times, over = partial(_product, "multiply"), partial(_product, "divide")


def _same(t: AnyTensor, *_: AnyTensor) -> AnyTensor:
    return t


def _negated(t: AnyTensor, *_: AnyTensor) -> AnyTensor:
    return -t


def _unit(x: AnyTensor) -> AnyTensor:
    """1 or -1, by the sign of `x`."""
    return e.apply("copysign", 1, x)


def _magnitude(t: AnyTensor, x: AnyTensor) -> AnyTensor:
    return where(x == 0, 0, t * _unit(x))


def _extreme(
    t: AnyTensor, own: AnyTensor, other: AnyTensor, beats: Callable[..., Any]
) -> AnyTensor:
    """The tangent of whichever operand `beats` the other, as a NaN does. A tie gets half."""
    wins, loses = beats(own, other) | (own != own), beats(other, own) | (other != other)
    return where(wins, where(loses, t * 0.5, t), 0)


def _extremes(beats: Callable[..., Any]) -> Sequence[Slope]:
    return lambda t, y, a, b: _extreme(t, a, b, beats), lambda t, y, a, b: _extreme(t, b, a, beats)


def _base(t: AnyTensor, _: AnyTensor, x: AnyTensor, p: AnyTensor) -> AnyTensor:
    constant = uniform(p._node)
    if constant is None:
        return times(t, times(x ** (p - 1), p))
    lower = x if constant == 2 else x ** (constant - 1)  # The compiler knows constant powers.
    return t if constant == 1 else times(t, times(lower, constant))


def _exponent(t: AnyTensor, y: AnyTensor, x: AnyTensor, p: AnyTensor) -> AnyTensor:
    return times(t, times(y, e.log(where((x == 0) & (p == 0), 1, x))))


def _softmax_share(t: AnyTensor, own: AnyTensor, other: AnyTensor) -> AnyTensor:
    """`t` times the weight of `own` in a softmax of two. Equal infinities share it."""
    return over(t, 1 + e.exp(where((own == other) & (abs(own) == math.inf), 0, other - own)))


def _over_squares(top: AnyTensor, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    radius = e.apply("hypot", a, b)
    return over(over(top, radius), radius)


def _gaussian(x: AnyTensor) -> AnyTensor:
    return e.exp(-(x * x)) * (2 / math.sqrt(math.pi))


SLOPES: dict[str, Sequence[Slope]] = {
    "where": (None, lambda t, y, c, a, b: where(c, t, 0), lambda t, y, c, a, b: where(c, 0, t)),
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "multiply": (lambda t, y, a, b: times(t, b), lambda t, y, a, b: times(t, a)),
    "divide": (lambda t, y, a, b: over(t, b), lambda t, y, a, b: over(times(-t, y), b)),
    "remainder": (_same, lambda t, y, a, b: times(-t, a // b)),
    "pow": (_base, _exponent),
    "negative": (_negated,),
    "abs": (lambda t, y, x: _magnitude(t, x),),
    "minimum": _extremes(e.less_equal),
    "maximum": _extremes(e.greater_equal),
    "sqrt": (lambda t, y, x: over(t, y + y),),
    "copysign": (lambda t, y, a, b: _magnitude(t, a) * _unit(b), None),
    "nextafter": (_same, None),
    "hypot": (lambda t, y, a, b: times(t, over(a, y)), lambda t, y, a, b: times(t, over(b, y))),
    "exp": (lambda t, y, x: times(t, y),),
    "expm1": (lambda t, y, x: times(t, e.exp(x)),),
    "log": (lambda t, y, x: over(t, x),),
    "log1p": (lambda t, y, x: over(t, 1 + x),),
    "log2": (lambda t, y, x: over(t, x * math.log(2)),),
    "log10": (lambda t, y, x: over(t, x * math.log(10)),),
    "logaddexp": (
        lambda t, y, a, b: _softmax_share(t, a, b),
        lambda t, y, a, b: _softmax_share(t, b, a),
    ),
    "sin": (lambda t, y, x: times(t, e.apply("cos", x)),),
    "cos": (lambda t, y, x: times(t, -e.apply("sin", x)),),
    "tan": (lambda t, y, x: times(t, 1 + y * y),),
    "asin": (lambda t, y, x: over(t, e.sqrt((1 - x) * (1 + x))),),
    "acos": (lambda t, y, x: over(-t, e.sqrt((1 - x) * (1 + x))),),
    "atan": (lambda t, y, x: over(t, 1 + x * x),),
    "atan2": (
        lambda t, y, a, b: times(t, _over_squares(b, a, b)),
        lambda t, y, a, b: times(t, _over_squares(-a, a, b)),
    ),
    "sinh": (lambda t, y, x: times(t, e.apply("cosh", x)),),
    "cosh": (lambda t, y, x: times(t, e.apply("sinh", x)),),
    "tanh": (lambda t, y, x: times(t, (1 - y) * (1 + y)),),
    "asinh": (lambda t, y, x: over(t, e.apply("hypot", x, 1)),),
    "acosh": (lambda t, y, x: over(t, e.sqrt(x - 1) * e.sqrt(x + 1)),),
    "atanh": (lambda t, y, x: over(t, (1 - x) * (1 + x)),),
    "erf": (lambda t, y, x: times(t, _gaussian(x)),),
    "erfc": (lambda t, y, x: times(t, -_gaussian(x)),),
    **dict.fromkeys(PIECEWISE_CONSTANT, ()),
}


def _along_direction(t: AnyTensor, z: AnyTensor) -> AnyTensor:
    """`t` in the frame of `z`: its real part is radial, and its imaginary part tangential."""
    return times(t, e.apply("sign", z).conj())


def _of_parts(re: Any, im: Any, like: AnyTensor) -> AnyTensor:
    return Tensor(node.from_parts(converted(re, like.dtype), converted(im, like.dtype)))


def _turn(t: AnyTensor, y: AnyTensor, z: AnyTensor) -> AnyTensor:
    angle = over(_along_direction(t, z).imag, abs(z))
    return times(_of_parts(0, angle, angle), y)


# Where a complex operand or result needs another row. The other functions are holomorphic.
COMPLEX_SLOPES: dict[str, Sequence[Slope]] = {
    "real": (lambda t, y, z: t.real,),
    "imag": (lambda t, y, z: t.imag,),
    "complex": (lambda t, *_: _of_parts(t, 0, t), lambda t, *_: _of_parts(0, t, t)),
    "abs": (lambda t, y, z: _along_direction(t, z).real,),
    "sign": (_turn,),
    "asin": (lambda t, y, z: over(t, e.apply("cos", y)),),
    "acos": (lambda t, y, z: over(-t, e.apply("sin", y)),),
    "asinh": (lambda t, y, z: over(t, e.apply("cosh", y)),),
    "acosh": (lambda t, y, z: over(t, e.apply("sinh", y)),),
}


def widened(x: Node) -> Node:
    """A half float as the float32 that derivatives are computed in. Anything else as it is."""
    return node.cast(x, accumulator(x.dtype)) if is_half(x.dtype) else x


def total(terms: Sequence[Node | None]) -> Node | None:
    """The sum of tangents, of which None is zero."""
    present = [x for x in terms if x is not None]
    return reduce(partial(apply, "add"), present) if present else None


def scalar_tangent(
    name: str, result: Node, operands: Sequence[Node], tangents: Sequence[Node | None]
) -> Node | None:
    """The tangent of a scalar operation's float `result`, from those of its operands."""
    if name == "cast":  # Rounded as the value is, so that products of halves stay such.
        return tangents[0] and widened(node.cast(tangents[0], result.dtype))
    xs = list(map(widened, operands))
    y = node.elementwise(name, xs, xs[-1].dtype) if is_half(result.dtype) else result
    is_special = name in COMPLEX_SLOPES and (is_complex(y.dtype) or is_complex(xs[0].dtype))
    slopes = (COMPLEX_SLOPES if is_special else SLOPES)[name]
    return total(
        [
            slope(*map(Tensor, (node.broadcast(t, y.shape), y, *xs)))._node
            for slope, t in zip(slopes, tangents, strict=False)
            if slope is not None and t is not None
        ]
    )
