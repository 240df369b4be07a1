"""The derivatives of the composites of linear algebra, by the formulas of perturbation theory.

A basis moves within itself by terms that are divided by the gaps between its values. Where values
are repeated those terms are left out, which is right for a function of the values alone, or of
their whole subspace. A function that weights each vector by its value, such as a matrix's square
root, needs their limit. So if both are used, repeated values are first spread apart by about the
root of the machine epsilon, and the derivative is that at a matrix so near.
"""

import math
from collections.abc import Callable, Sequence

from gpudsl.base.dtypes import is_complex
from gpudsl.graph import matrices as m
from gpudsl.graph.composites import expression
from gpudsl.graph.expressions import Expr, call, concatenate, from_parts, full, where
from gpudsl.graph.node import Node
from gpudsl.transforms.autodiff.linearising import Active, Dual, Rule
from gpudsl.transforms.control import branch
from gpudsl.transforms.ops.contractions import Labelled, contract
from gpudsl.transforms.ops.markers import STOP_GRADIENT
from gpudsl.transforms.ops.products import times

# Values count as repeated within so many epsilons of the largest, times the root of their number.
_REPEATED = 8


def _dot(first: Expr, *rest: Expr) -> Expr:
    """The product of matrices with one batch, any of which may be a tangent."""
    for x in rest:
        *batch, row, inner, column = range(len(x.shape) + 1)
        a, b = Labelled(first.node, (*batch, row, inner)), Labelled(x.node, (*batch, inner, column))
        first = Expr(contract(a, b, (*batch, row, column), (*first.shape[:-1], x.shape[-1])))
    return first


def _inverse(a: Expr) -> Expr:
    return expression("solution", a, m.identity(a.shape, a.dtype))[0]


def _imaginary(x: Expr) -> Expr:
    """`x` with no real part."""
    return from_parts(x.real.like(0), x.imag)


def _rule(f: Callable[..., Sequence[tuple[Expr, Expr | None]]]) -> Rule:
    """The rule for a composite of one matrix. `f` gives each result with its tangent."""

    def rule(step: Active) -> list[Dual]:
        (a,), (t,) = step.primals, step.tangents
        assert t is not None
        pairs = f(step, Expr(a), Expr(t).broadcast(*a.shape), **dict(step.op.attributes))
        return [Dual(y.node, None if dy is None else dy.node) for y, dy in pairs]

    return rule


def _solve(step: Active) -> list[Dual]:
    (x, *flags), (a, _), (da, db) = step.results(), step.primals, step.tangents
    terms = [Expr(db)] if db else []
    terms += [-_dot(Expr(da), Expr(x))] if da else []
    (dx,) = expression("solution", Expr(a), sum(terms[1:], terms[0]).broadcast(*x.shape))
    return [Dual(x, dx.node), *map(Dual, flags)]


def _cofactors(a: Expr, determinants: Expr) -> Expr:
    """From the inverse or, if a matrix has none, from products of all singular values but one."""
    usual = _inverse(a).transposed * determinants[..., None, None]
    is_lost = m.is_not_finite(usual) | (determinants == 0)[..., None, None]

    def by_svd() -> list[Node]:
        values, u, vh = expression("svd", a, vectors=True, complete=False)
        is_own = m.row_numbers(a) == m.column_numbers(a)
        others = where(is_own, 1, values[..., None]).reduce("prod", -2)
        sign = expression("det", u)[0] * expression("det", vh)[0]
        return [where(is_lost, _dot(u * others, vh).conj() * sign[..., None, None], usual).node]

    return Expr(branch(m.any_at_all(is_lost).node, by_svd, lambda: [usual.node])[0])


def _pairing(t: Expr, x: Expr) -> Expr:
    """The sum of `t * x` over each matrix."""
    return Expr(times(t.node, x.node)).sum(-2, -1)[..., 0, 0]


def _det(step: Active, a: Expr, t: Expr) -> list[tuple[Expr, Expr]]:
    y = Expr(*step.results())
    return [(y, _pairing(t, _cofactors(a, y)))]


def _slogdet(step: Active, a: Expr, t: Expr) -> list[tuple[Expr, Expr | None]]:
    (sign, size), trace = map(Expr, step.results()), _pairing(t, _inverse(a).transposed)
    return [(sign, _imaginary(trace) * sign if is_complex(a.dtype) else None), (size, trace.real)]


def _cholesky(step: Active, a: Expr, t: Expr) -> list[tuple[Expr, Expr | None]]:
    factor, flags = map(Expr, step.results())
    inverse, rows, columns = _inverse(factor), m.row_numbers(a), m.column_numbers(a)
    whole = _dot(inverse, m.hermitian(t), inverse.adjoint)
    half = where(rows > columns, whole, where(rows == columns, whole * 0.5, 0))
    return [(factor, where(rows >= columns, _dot(factor, half), 0)), (flags, None)]


def _completed(basis: Expr, moved: Expr) -> Expr:
    """The tangent of a basis, given that of its first columns. The rest only stay orthogonal."""
    count = moved.shape[-1]
    if count == basis.shape[-1]:
        return moved
    return concatenate(
        [moved, -_dot(basis[..., :count], _dot(moved.adjoint, basis[..., count:]))], -1
    )


def _qr(step: Active, a: Expr, t: Expr, *, complete: bool) -> list[tuple[Expr, Expr]]:
    (whole_q, whole_r), count = map(Expr, step.results()), min(a.shape[-2:])
    q, r = whole_q[..., :count], whole_r[..., :count, :]
    moved = _dot(t[..., :count], _inverse(r[..., :count]))
    within = _dot(q.adjoint, moved)
    rows, columns = m.row_numbers(within), m.column_numbers(within)
    turn = where(rows > columns, within, 0)
    turn = turn - turn.adjoint
    turn = turn + where(rows == columns, _imaginary(within), 0) if is_complex(a.dtype) else turn
    dr = where(rows <= m.column_numbers(r), _dot(q.adjoint, t) - _dot(turn, r), 0)
    spare = full(0, whole_r[..., count:, :].shape, a.dtype)
    return [
        (whole_q, _completed(whole_q, moved + _dot(q, turn - within))),
        (whole_r, concatenate([dr, spare], -2)),
    ]


def _noise(values: Expr) -> Expr:
    """The rounding error of a row of eigenvalues or singular values."""
    return abs(values).reduce("max", -1) * (
        _REPEATED * m.epsilon(values) * math.sqrt(values.shape[-1])
    )


def _reciprocals(x: Expr, least: Expr) -> Expr:
    """`1 / x`, or 0 where its magnitude is at most `least`."""
    is_small = abs(x) <= least
    return where(is_small, 0, 1 / where(is_small, 1, x))


def _spread(step: Active, values: Expr, direction: int) -> Expr:
    """A row of values, with repeated ones moved apart if the step's vectors are used with them."""
    if not (step.useful & 1 and step.useful >> 1):
        return values
    fixed = Expr(STOP_GRADIENT.of(values.node))
    is_same = abs(fixed - fixed.transposed) <= _noise(fixed)
    sides = call("sign", m.column_numbers(fixed) - m.row_numbers(fixed.transposed))
    ones = is_same.astype(abs(fixed).dtype)
    places = (ones * sides.astype(ones.dtype)).sum(-2) / call("sqrt", ones.sum(-2))
    return values + places * abs(fixed) * (direction * math.sqrt(m.epsilon(values)) / 2)


def _gauge(vectors: Expr, moved: Expr) -> Expr:
    """The imaginary rate at which the leading element of each complex column would turn."""
    leading = m.is_leading(Expr(STOP_GRADIENT.of(vectors.node)))
    return _imaginary(where(leading, moved, 0).sum(-2)) / where(leading, vectors.real, 0).sum(-2)


def _eigen(step: Active, a: Expr, t: Expr, *, vectors: bool) -> list[tuple[Expr, Expr]]:
    values, basis = expression(step.op.name, a, vectors=True)
    is_hermitian = step.op.name == "eigh"
    values, t = _spread(step, values[..., None, :], 1), m.hermitian(t) if is_hermitian else t
    dual = basis.adjoint if is_hermitian else _inverse(basis)
    pushed = _dot(t.astype(basis.dtype), basis)
    rates = (dual.transposed * pushed).sum(-2)[..., 0, :]
    found = [(values[..., 0, :], rates.real if is_hermitian else rates)]
    if not vectors:
        return found
    weights = _reciprocals(values - values.transposed, _noise(values))
    moved = _dot(basis, _dot(dual, pushed) * weights)
    if not is_hermitian:  # The columns keep their norms.
        moved = moved - basis * (basis.conj() * moved).sum(-2).real
    if is_complex(basis.dtype):
        moved = moved - basis * _gauge(basis, moved)
    return [*found, (basis, moved)]


def _svd(
    step: Active, a: Expr, t: Expr, *, vectors: bool, complete: bool
) -> list[tuple[Expr, Expr]]:
    values, whole_u, whole_vh = expression("svd", a, vectors=True, complete=complete)
    count, whole_v = values.shape[-1], whole_vh.adjoint
    values = _spread(step, values[..., None, :], -1)
    u, v = whole_u[..., :count], whole_v[..., :count]
    pushed, noise = _dot(t, v), _noise(values)
    found = [(values[..., 0, :], (u.conj() * pushed).sum(-2).real[..., 0, :])]
    if not vectors:
        return found
    within, weights = _dot(u.adjoint, pushed), _reciprocals(values, noise)
    together = (within + within.adjoint) * (0.5 * _reciprocals(values - values.transposed, noise))
    apart = (within - within.adjoint) * (0.5 * _reciprocals(values + values.transposed, noise))
    du, dv = _dot(u, together + apart), _dot(v, together - apart)
    if u.shape[-2] > count:
        du = du + (pushed - _dot(u, within)) * weights
    if v.shape[-2] > count:
        dv = dv + (_dot(t.adjoint, u) - _dot(v, within.adjoint)) * weights
    du, dv = _completed(whole_u, du), _completed(whole_v, dv)
    if is_complex(a.dtype):
        turns = _gauge(whole_u, du)
        own = concatenate([turns[..., :count], _gauge(whole_v, dv)[..., count:]], -1)
        du, dv = du - whole_u * turns, dv - whole_v * own
    return [*found, (whole_u, du), (whole_vh, dv.adjoint)]


def pseudoinverse_tangent(a: Expr, inverse: Expr, t: Expr) -> Expr:
    """Golub and Pereyra's formula, which holds while the rank stays as it is."""
    t = t.broadcast(*a.shape)
    left, right = _dot(inverse.adjoint, t.adjoint), _dot(t.adjoint, inverse.adjoint, inverse)
    outside = left - _dot(left, a, inverse)
    return _dot(inverse, outside - _dot(t, inverse)) + right - _dot(inverse, _dot(a, right))


RULES: dict[object, Rule] = {
    **dict.fromkeys(("solve", "solution"), _solve),
    "det": _rule(_det),
    "slogdet": _rule(_slogdet),
    "cholesky": _rule(_cholesky),
    "qr": _rule(_qr),
    **dict.fromkeys(("eigh", "eig"), _rule(_eigen)),
    "svd": _rule(_svd),
}
