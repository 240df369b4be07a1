"""The lowering for `to_jax`, whose result JAX differentiates by the conventions of `gpudsl.grad`.

A step that is not linear gets a custom JVP: the graph that `gpudsl.grad` has for its tangent. That
graph is lowered in the same way, so the conventions hold to any order.
"""

import copy
import math
import operator
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import jax
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import DType, accumulator, is_complex, is_float, is_inexact
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, Operation, Step, TensorType
from gpudsl.graph.scalar_ops import PART_OPS
from gpudsl.interpreters.jax import reductions, scalars
from gpudsl.interpreters.jax.contractions import contract, with_zeros_winning
from gpudsl.interpreters.jax.convolutions import convolve
from gpudsl.interpreters.jax.derivatives import (
    Tangents,
    attach,
    pushed_forward,
    stopped,
)
from gpudsl.interpreters.jax.faults import Fault, halved, report
from gpudsl.interpreters.jax.host import captured
from gpudsl.interpreters.jax.lowering import Lowering, alone, constant_at
from gpudsl.interpreters.jax.pullbacks import transpose_of
from gpudsl.interpreters.jax.tangents import Operand, backward_graph, tangent_graph
from gpudsl.interpreters.jax.zero_wins import ORDINARY, ZERO_WINS, times
from gpudsl.passes.capabilities import refuse_lacking
from gpudsl.runtime.failures import Blame
from gpudsl.transforms.ops.contractions import Contraction
from gpudsl.transforms.ops.convolutions import Convolution, as_convolution
from gpudsl.transforms.ops.markers import Anchor, Checkpoint, CustomVJP, Layer
from gpudsl.transforms.ops.products import Product
from gpudsl.transforms.ops.recurrences import Recurrence

# The scalar operations for which JAX's own derivative is ours.
_LINEAR = frozenset({"add", "subtract", "negative", "where", "cast", "bitcast"})
# On a CPU, XLA's own sum over a last axis of 3 took six times as long as two additions.
_MOST_UNROLLED_TERMS = 4
# XLA's own matrix product adds runs of 1,024 terms on a CPU. Cutting one of 784 terms into blocks
# made it 1.4 times as slow.
_BLOCK_TERMS = 512


class DifferentiableLowering(Lowering):
    """Lowers a graph that may have `TraceOp`s."""

    def _step(
        self, graph: Graph, step: Step, xs: Any, inputs: Sequence[Array], path: tuple[int, ...]
    ) -> Any:
        op, x64 = step.op, self._x64
        types = tuple(graph.steps[operand].type for operand in step.operands)
        constants = [constant_at(graph, operand) for operand in step.operands]
        value = partial(_value, step, types, x64)
        is_native = is_float(step.dtype) and self._is_transformable(step.dtype)
        match op:
            case p.Map(name) | Product(name) if any(is_complex(x) for _, x in (step.type, *types)):
                if name in _LINEAR or name in PART_OPS or not is_inexact(step.dtype):
                    return value(*xs)
                if name == "multiply":  # Its slope is a product again.
                    return xs[0] * xs[1]
                return _with_rule(op, value(*stopped(xs)), xs, constants, x64)
            case p.Map(name):
                return _scalar(name, xs, step.dtype, constants, x64)
            case Product(name):
                return ZERO_WINS[name](*xs)
            case Anchor():
                return xs[0]
            case Layer(tangent=None):
                return value(*stopped(xs))
            case Checkpoint(body):
                run = partial(self._detached()._body, body, (*path, 0))
                results, self.fault = jax.checkpoint(run)(self.fault, *xs)
                return results
            case CustomVJP():
                return self._custom(op, types, xs, path)
            case Contraction() if is_native:
                return with_zeros_winning(partial(contract, op), *xs)
            case Convolution() if is_native:
                return with_zeros_winning(partial(convolve, op), *xs)
            case p.Call("convolution") if is_native:
                return convolve(as_convolution(op, step.shape), *xs)
            case p.Call("matmul") if is_native:
                return reductions.matmul(xs[0], xs[1], _BLOCK_TERMS)
            case p.Reduce("sum", axes) if _is_short_sum(axes, xs[0]):
                return reductions.short_sum(xs[0])
            case _ if _has_rule(op) and is_inexact(step.dtype):
                return _with_rule(op, value(*stopped(xs)), xs, constants, x64)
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
        self, op: CustomVJP, types: Sequence[TensorType], xs: list[Array], path: tuple[int, ...]
    ) -> list[Array]:
        """The results of a `custom_vjp`. What its function captured goes through the body."""
        detached, backward = self._detached(), cache(partial(backward_graph, op, types))
        floats = [k for k, (_, dtype) in enumerate(op.body.output_types) if is_inexact(dtype)]
        others = [k for k in range(len(op.body.outputs)) if k not in floats]
        count, end = len(xs), len(xs) + len(others)

        def body(fault: Fault, *xs: Array) -> list[Array]:
            results, _ = detached._body(op.body, (*path, 0), fault, *xs)
            return [results[k] for k in floats]

        def tangent(ys: list[Array], operands: list[Array], given: Tangents) -> Tangents:
            xs, fault, terms = operands[:count], Fault(*operands[end:]), []
            if ruled := {k: t for k, t in enumerate(given[: op.arguments]) if t is not None}:
                found = dict(zip(floats + others, ys + operands[count:end], strict=True))
                residuals = xs + [found[k] for k in sorted(found)]
                pull_back = partial(detached._pull_back, backward(), count, floats, list(ruled))
                places = [count + k for k in floats]
                terms.append(transpose_of(pull_back, residuals, list(ruled.values()), places))
            through_body = [None] * op.arguments + given[op.arguments : count]
            if any(t is not None for t in through_body):
                terms.append(pushed_forward(partial(body, fault), xs, through_body))
            return [reduce(operator.add, each) for each in zip(*terms, strict=True)]

        before, results = self.fault, self.evaluate(op.body, stopped(xs), (*path, 0))
        if floats:
            operands = [*xs, *(results[k] for k in others), *before]
            ys = attach(tangent, [results[k] for k in floats], operands)
            for k, y in zip(floats, ys, strict=True):
                results[k] = y
        return results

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


def _is_short_sum(axes: tuple[int, ...], x: Array) -> bool:
    return axes == (x.ndim - 1,) and is_float(x.dtype) and 1 < x.shape[-1] <= _MOST_UNROLLED_TERMS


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
    graph = step.op.decomposition(types) if isinstance(step.op, p.TraceOp) else alone(step, types)
    return Lowering(None, checked=False, x64=x64).evaluate(graph, xs)[0]


def _scalar(
    name: str, xs: Sequence[Array], dtype: DType, constants: Sequence[p.Constant | None], x64: bool
) -> Array:
    if name in _LINEAR or not is_float(dtype) or _is_scaling(name, constants, dtype):
        return scalars.apply(name, xs, dtype, None)
    if name in ORDINARY:
        widened = (scalars.cast(x, accumulator(dtype)) for x in xs)
        return scalars.cast(ORDINARY[name](*widened), dtype)
    y = scalars.apply(name, stopped(xs), dtype, None)
    return _with_rule(p.Map(name), y, xs, constants, x64)


def _is_scaling(name: str, constants: Sequence[p.Constant | None], dtype: DType) -> bool:
    """Whether it multiplies or divides by a constant that is finite and not 0."""
    factors = {"multiply": constants, "divide": constants[1:]}.get(name, ())
    return any(0 < abs(x.value(dtype).item()) < math.inf for x in factors if x)


def _with_rule(
    op: Operation, y: Array, xs: Sequence[Array], constants: Sequence[p.Constant | None], x64: bool
) -> Array:
    """`y`, the result of `op`, with the derivative by `xs` that `gpudsl.grad` has for it."""

    def tangent(results: list[Array], xs: list[Array], given: Tangents) -> Tangents:
        (y,) = results
        operands = tuple(
            Operand(x.shape, x.dtype, constant, t is not None)
            for x, constant, t in zip(xs, constants, given, strict=True)
        )
        if (graph := tangent_graph(op, (y.shape, y.dtype), operands)) is None:
            return [None]
        widened = [t.astype(accumulator(t.dtype)) for t in given if t is not None]
        lowering = DifferentiableLowering(None, checked=False, x64=x64)
        return [lowering.evaluate(graph, [y, *xs, *widened])[0].astype(y.dtype)]

    return attach(tangent, [y], xs)[0]


def _compose(first: Sequence[Array], then: Sequence[Array]) -> tuple[Array, Array]:
    """Two steps of a `Recurrence` as one. Each is a factor and a term."""
    return times(first[0], then[0]), times(first[1], then[0]) + then[1]
