"""For `cross_check`: fails if a factorisation does not multiply back to its matrix.

Factors cannot be compared with those of the plain body, since they may be ill-conditioned or not
unique. Each function here takes a composite's operands and results, and gives its backward errors.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from gpudsl.base.dtypes import BOOL
from gpudsl.compiler.lower.cross_check import failing_if, plain
from gpudsl.graph import composites, node
from gpudsl.graph import matrices as m
from gpudsl.graph.expressions import Expr, call, from_parts, full, on_nodes, where
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Step
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.calls import inline_call
from gpudsl.passes.complex_numbers import PLANAR, with_parts

# Residuals, each with the size that rounding is relative to. One that is not finite is passed over.
_Errors: TypeAlias = Iterator[tuple[Expr, Expr]]

_ROUNDINGS = 32  # For each row and column.


def _times(a: Expr, b: Expr) -> Expr:
    return (a[..., None] * b[..., None, :, :]).sum(-2)[..., 0, :]


def _largest(x: Expr) -> Expr:
    return m.magnitude(x).reduce("max", -2, -1)


def _not_orthonormal(q: Expr) -> Expr:
    return _times(q.adjoint, q) - m.identity(q.shape[-1:] * 2, q.dtype)


def _solve(a: Expr, b: Expr, x: Expr, _: Expr) -> _Errors:
    yield _times(a, x) - b, abs(a).sum(-1).reduce("max", -2) * _largest(x) + _largest(b)


def _pivots(a: Expr, found: Expr) -> _Errors:
    """The determinant has no residual, so it is compared as closely as the condition allows."""
    body = plain(composites.instantiate("pivots", ((a.shape, a.dtype),)))
    ours, theirs = found[..., None, :], Expr(node.call(body, [a.node])[0])[..., None, :]
    eye = m.identity(a.shape, a.dtype)
    condition = abs(a).sum(-2, -1) * _largest(composites.expression("solve", a, eye)[0])
    size = where(condition * m.epsilon(a) < 1 / _ROUNDINGS, condition, math.inf)
    logarithms = call("log", abs(ours)), call("log", abs(theirs))
    yield (logarithms[0] - logarithms[1]).sum(-1), size + abs(logarithms[1]).sum(-1)
    yield (m.phase(ours) * m.phase(theirs).conj()).reduce("prod", -1) - 1, size


def _cholesky(a: Expr, lower: Expr, has_failed: Expr) -> _Errors:
    a = m.hermitian(a)
    yield _times(lower, lower.adjoint) - a, m.poisoned(has_failed[..., None, None], _largest(a))


def _qr(a: Expr, q: Expr, r: Expr) -> _Errors:
    yield _times(q, r) - a, _largest(a)
    yield _not_orthonormal(q), _largest(a) * 0 + 1


def _scaled(a: Expr, values: Expr) -> tuple[Expr, Expr, Expr]:
    """A matrix and a row of its values, both near 1, and the matrix's Frobenius norm then."""
    factor = 1 / m.power_of_two_near(_largest(a))
    return (
        a * factor,
        values[..., None, :] * factor,
        call("sqrt", m.squared(a * factor).sum(-2, -1)),
    )


def _eig(a: Expr, values: Expr, *vectors: Expr) -> _Errors:
    a, values, norm = _scaled(a, values)
    yield values.sum(-1) - m.diagonal(a).sum(-1), norm
    yield (values * values).sum(-1) - (a * a.transposed).sum(-2, -1), norm * norm
    for v in vectors:
        yield _times(a, v) - v * values, norm
        yield m.squared(v).sum(-2) - 1, norm * 0 + 1


def _eigh(a: Expr, values: Expr, *vectors: Expr) -> _Errors:
    yield from _eig(a := m.hermitian(a), values, *vectors)
    yield from ((_not_orthonormal(v), _largest(a) * 0 + 1) for v in vectors)


def _svd(a: Expr, values: Expr, *bases: Expr) -> _Errors:
    (a, values, norm), count = _scaled(a, values), values.shape[-1]
    yield (values * values).sum(-1) - norm * norm, norm * norm
    if bases:
        u, vh = bases
        yield _times(u[..., :count] * values, vh[..., :count, :]) - a, norm
        yield from ((_not_orthonormal(q), norm * 0 + 1) for q in (u, vh.adjoint))


_CHECKS: dict[str, Callable[..., _Errors]] = {
    f.__name__[1:]: f for f in (_solve, _pivots, _cholesky, _qr, _eig, _eigh, _svd)
}


def check_residual(rewriter: Rewriter, step: Step) -> Replacement:
    """The rule that adds a check to the call of a factorisation, and declines any other."""
    op = step.op
    assert isinstance(op, Call)
    if (name := op.name.removeprefix(PLANAR)) not in _CHECKS:
        return None
    return failing_if(
        rewriter,
        step,
        partial(_is_wrong, name, op, len(step.operands)),
        "leaves too large a residual",
    )


def _is_wrong(name: str, op: Call, count: int, *nodes: node.Node) -> list[node.Node]:
    width = count // (1 + (name == "solve"))

    def is_wrong(*parts: Expr) -> list[Expr]:
        xs = [
            from_parts(*parts[k : k + 2]) if width == 2 else parts[k]
            for k in range(0, count, width)
        ]
        types = tuple((x.shape, x.dtype) for x in xs)
        rest = iter(parts[count:])
        for _, dtype in composites.instantiate(name, types, op.attributes).body.output_types:
            xs.append(from_parts(next(rest), next(rest)) if dtype.kind == "c" else next(rest))
        unit, found = _ROUNDINGS * sum(xs[0].shape[-2:]), full(False, (), BOOL)
        for error, size in _CHECKS[name](*xs):
            allowed = (size * m.epsilon(error) + float(np.finfo(error.dtype).tiny)) * unit
            found |= m.any_at_all(~(_largest(error) <= allowed) & (size * unit < math.inf))
        return [found]

    body = rewrite(with_parts(define(on_nodes(is_wrong), *nodes)), [Rule(Call, inline_call)])
    return node.call(Call("residual", body), nodes)
