"""The lowering for `to_jax`, whose result JAX differentiates by the conventions of `gpudsl.grad`.

A step that is not linear gets a custom JVP: the graph that `gpudsl.grad` has for its tangent. That
graph is lowered in the same way, so the conventions hold to any order.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import DType, accumulator, is_float
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, Operation, Step, TensorType
from gpudsl.interpreters.jax import scalars
from gpudsl.interpreters.jax.convolutions import convolve
from gpudsl.interpreters.jax.derivatives import (
    Tangents,
    differentiated_as,
    pushed_forward,
    with_tangent,
)
from gpudsl.interpreters.jax.faults import Fault, halved, report
from gpudsl.interpreters.jax.host import captured
from gpudsl.interpreters.jax.lowering import Lowering, constant_at
from gpudsl.interpreters.jax.meshes import sharded_as, varying_as
from gpudsl.interpreters.jax.pullbacks import transpose_of
from gpudsl.interpreters.jax.tangents import Operand, backward_graph, tangent_graph
from gpudsl.interpreters.jax.zero_wins import PRODUCTS, times
from gpudsl.passes.capabilities import refuse_lacking
from gpudsl.runtime.failures import Blame
from gpudsl.transforms.dependence import PIECEWISE_CONSTANT
from gpudsl.transforms.ops.contractions import Contraction
from gpudsl.transforms.ops.convolutions import Convolution, as_convolution
from gpudsl.transforms.ops.markers import Anchor, Checkpoint, CustomVJP, Layer
from gpudsl.transforms.ops.products import Product
from gpudsl.transforms.ops.recurrences import Recurrence

# The scalar operations for which JAX's own derivative is ours.
_LINEAR = frozenset({"add", "subtract", "negative", "where", "cast", "bitcast"})


class DifferentiableLowering(Lowering):
    """Lowers a graph that may have `TraceOp`s."""

    def _step(
        self, graph: Graph, step: Step, xs: Any, inputs: Sequence[Array], path: tuple[int, ...]
    ) -> Any:
        op, x64 = step.op, self._x64
        types = tuple(graph.steps[operand].type for operand in step.operands)
        constants = [constant_at(graph, operand) for operand in step.operands]
        value = partial(_value, step, types, x64)
        match op:
            case p.Map(name):
                return _scalar(name, xs, step.dtype, constants, x64)
            case Product(name):
                return PRODUCTS[name](*xs)
            case Anchor():
                return xs[0]
            case Layer(tangent=None):
                return lax.stop_gradient(value(*xs))
            case Checkpoint(body):
                run = partial(self._detached()._body, body, (*path, 0))
                results, self.fault = jax.checkpoint(run)(self.fault, *xs)  # type: ignore[attr-defined]
                return results
            case CustomVJP():
                *results, check, bad = self._detached()._custom(op, types, path)(*self.fault, *xs)
                self.fault = Fault(check, bad)
                return results
            case Contraction() if self._is_transformable(step.dtype):
                return differentiated_as(partial(_einsum, op))(value)(*xs)
            case Convolution() if self._is_transformable(step.dtype):
                return differentiated_as(partial(convolve, op))(value)(*xs)
            case p.Call("convolution") if is_float(step.dtype) and self._is_transformable(
                step.dtype
            ):
                return convolve(as_convolution(op, step.shape), *xs)
            case _ if _has_rule(op) and is_float(step.dtype):
                return _with_rule(op, value, constants, x64)(*xs)
            case Recurrence(axis):
                return lax.associative_scan(_compose, tuple(xs), axis=axis)[1]
            case p.TraceOp():
                return self.evaluate(op.decomposition(types), xs, (*path, 0))[0]
        return super()._step(graph, step, xs, inputs, path)

    def _masked(self, name: str, xs: Sequence[Array], dtype: DType, active: Array) -> Array:
        xs = [jnp.where(active, x, lax.stop_gradient(x)) for x in xs]  # No other has a derivative.
        return _scalar(name, xs, dtype, [None] * len(xs), self._x64)

    def _detached(self) -> "DifferentiableLowering":
        """A lowering of bodies that shares these checks and holds no tracer, for JAX to keep."""
        other = copy.copy(self)
        other.fault, other._parameters = Fault(None, None), ()
        return other

    def _custom(
        self, op: CustomVJP, types: Sequence[TensorType], path: tuple[int, ...]
    ) -> Callable[..., Any]:
        """The function from a fault's two parts and the operands, to the results and a fault's."""
        backward = cache(partial(backward_graph, op, types))

        def value(check: Array, bad: Array, *xs: Array) -> list[Array]:
            results, fault = self._body(op.body, (*path, 0), Fault(check, bad), *xs)
            return varying_as(xs, [*results, *fault])  # type: ignore[no-any-return]

        def tangent(results: list[Array], operands: Sequence[Array], given: Tangents) -> list[Any]:
            end, xs, ys = 2 + op.arguments, operands[2:], results[:-2]
            ruled = {k: t for k, t in enumerate(given[2:end]) if t is not None}
            floats = [k for k, y in enumerate(ys) if is_float(y.dtype)]
            found: dict[int, Array] = {}
            if ruled and floats:
                pull_back = partial(self._pull_back, backward(), len(xs), floats, list(ruled))
                places = [len(xs) + k for k in floats]
                terms = transpose_of(pull_back, [*xs, *ys], list(ruled.values()), places)
                found = dict(zip(floats, terms, strict=True))
            if any(t is not None for t in given[end:]):  # What is captured goes through the body.
                terms = pushed_forward(value, operands, [*[None] * end, *given[end:]])
                found = {k: found[k] + terms[k] if found else terms[k] for k in floats}
            return [found[k] if k in found else _zero_tangent(y) for k, y in enumerate(results)]

        return with_tangent(value, tangent)

    def _pull_back(
        self,
        backward: Frozen,
        count: int,
        floats: Sequence[int],
        wanted: Sequence[int],
        residuals: list[Array],
        cotangents: list[Array],
    ) -> list[Array]:
        """Runs a user's rule. The `residuals` are `count` operands, and then the results.

        The `cotangents` are those of the results `floats`. It gives those of the operands `wanted`.
        """
        given = dict(zip(floats, cotangents, strict=True))
        inputs = residuals + [
            given.get(k, jnp.zeros_like(y)) for k, y in enumerate(residuals[count:])
        ]
        with Blame(backward):
            refuse_lacking(backward.graph, "jax", (), debug=False)
            inputs += map(captured, backward.inputs[len(inputs) :])
            parameters = list(map(captured, backward.scalars))
        lowering = DifferentiableLowering(None, parameters, checked=self._checked, x64=self._x64)
        found = lowering.evaluate(backward.graph, inputs)
        if lowering.checks:
            report(lowering.checks, backward, halved(lowering.fault))
        return [found[k] for k in wanted]


def _has_rule(op: Operation) -> bool:
    """Whether JAX's own derivative of a step on whole tensors would break a convention."""
    match op:
        case p.Reduce(monoid) | p.Scan(monoid) | p.Scatter(monoid):
            return monoid in ("prod", "min", "max")
        case p.Call(name):
            return name == "softmax"
    return isinstance(op, Layer)


def _value(step: Step, types: tuple[TensorType, ...], x64: bool, *xs: Array) -> Array:
    """The result of a step that cannot fail, by code that JAX is not to differentiate."""
    if isinstance(step.op, p.TraceOp):
        graph = step.op.decomposition(types)
    else:
        inputs = [Step(p.Input(k), (), *kind) for k, kind in enumerate(types)]
        graph = Graph((*inputs, step._replace(operands=tuple(range(len(xs))))), (len(xs),))
    return Lowering(None, checked=False, x64=x64).evaluate(graph, xs)[0]


def _scalar(
    name: str, xs: Sequence[Array], dtype: DType, constants: Sequence[p.Constant | None], x64: bool
) -> Array:
    def value(*xs: Array) -> Array:
        return scalars.apply(name, xs, dtype, None)

    if name in _LINEAR or not is_float(dtype):
        return value(*xs)
    if name in PIECEWISE_CONSTANT:
        return value(*map(lax.stop_gradient, xs))
    return _with_rule(p.Map(name), value, constants, x64)(*xs)


def _with_rule(
    op: Operation, value: Callable[..., Array], constants: Sequence[p.Constant | None], x64: bool
) -> Callable[..., Array]:
    """`value`, with the derivative that `gpudsl.grad` has for `op`."""

    def tangent(y: Array, xs: Sequence[Array], given: Tangents) -> Array:
        operands = tuple(
            Operand(x.shape, x.dtype, constant, t is not None)
            for x, constant, t in zip(xs, constants, given, strict=True)
        )
        if (graph := tangent_graph(op, (y.shape, y.dtype), operands)) is None:
            return jnp.zeros_like(y)
        widened = [t.astype(accumulator(t.dtype)) for t in given if t is not None]
        lowering = DifferentiableLowering(None, checked=False, x64=x64)
        (found,) = lowering.evaluate(graph, [y, *xs, *widened])
        return sharded_as(varying_as([y], found.astype(y.dtype)), jax.typeof(y))

    return with_tangent(value, tangent)


def _compose(first: Sequence[Array], then: Sequence[Array]) -> tuple[Array, Array]:
    """Two steps of a `Recurrence` as one. Each is a factor and a term."""
    return times(first[0], then[0]), times(first[1], then[0]) + then[1]


def _einsum(op: Contraction, a: Array, b: Array) -> Array:
    return jnp.einsum(a, op.left, b, op.right, op.result, precision=lax.Precision.HIGHEST)


def _zero_tangent(x: Array) -> Any:
    return jnp.zeros_like(x) if is_float(x.dtype) else np.zeros(x.shape, jax.dtypes.float0)
