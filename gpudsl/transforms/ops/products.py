"""The elementwise products of the chain rule, in which an exact zero wins over infinity and NaN."""

import cmath
import math
import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from gpudsl.graph import node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, TensorType
from gpudsl.graph.node import Node, Placeholder, apply
from gpudsl.graph.primitives import TraceOp
from gpudsl.transforms.facts import uniform

_FOLDED = {"multiply": operator.mul, "divide": operator.truediv}


@dataclass(frozen=True)
class Product(TraceOp):
    """`multiply` or `divide`, but 0 if a factor is 0. A divisor is the reciprocal of a factor."""

    name: str

    keeps_order: ClassVar[bool] = True

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return _decomposition(self.name, operands)


@lru_cache(maxsize=1024)
def _decomposition(name: str, types: tuple[TensorType, ...]) -> Graph:
    def guarded(a: Node, b: Node) -> list[Node]:
        plain = apply(name, a, b)
        other = (b, 0) if name == "multiply" else (apply("abs", b), math.inf)
        vanishes = apply("bitwise_or", apply("equal", a, 0), apply("equal", *other))
        # Scalar programs have no `Product`, so this is what a further derivative sees of one there.
        # It must then depend on a factor that is 0.
        if not plain.shape:
            vanishes = apply("bitwise_and", vanishes, apply("not_equal", plain, plain))
        return [apply("where", vanishes, 0, plain)]

    return define(guarded, *(Placeholder(*x) for x in types))


def times(a: Node, b: Node) -> Node:
    """`a * b`, which is 0 wherever either is."""
    return product("multiply", a, b)


def over(a: Node, b: Node) -> Node:
    """`a / b`, which is 0 wherever `a` is 0 or `b` is infinite."""
    return product("divide", a, b)


def product(name: str, a: Node, b: Node) -> Node:
    """`times` or `over`. Next to a constant that is finite and not 0, it is a plain operation."""
    if _is_ordinary(uniform(a)) or _is_ordinary(uniform(b)):
        return plain_product(name, a, b)
    plain = apply(name, a, b)
    return Node(Product(name), plain.operands, plain.shape, plain.dtype)


def plain_product(name: str, a: Node, b: Node) -> Node:
    """`a * b` or `a / b`, with constants folded, as most cotangents start as one."""
    shape, left, right = node.common_shape(name, [a.shape, b.shape]), uniform(a), uniform(b)
    if right == 1 or (left == 1 and name == "multiply"):
        return node.broadcast(a if right == 1 else b, shape)
    if left is not None and right is not None:
        with np.errstate(all="ignore"):
            value = _FOLDED[name](np.array(left, a.dtype), np.array(right, a.dtype))
        return node.full(value, shape, a.dtype)
    return apply(name, a, b)


def _is_ordinary(value: float | None) -> bool:
    return value is not None and value != 0 and cmath.isfinite(value)
