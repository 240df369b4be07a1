"""Hermitian eigenproblems and singular values by Jacobi rotations, in array operations.

A sweep is a round-robin tournament, in each round of which every column is rotated with one other.
A matrix that has converged is rotated by exactly nothing, so its batch does not change its result.
The functions are named for the LAPACK routines that they stand for. They take matrices that are
finite and scaled to about 1.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I32
from gpudsl.graph import matrices as m
from gpudsl.graph.elimination import geqrf
from gpudsl.graph.expressions import Expr, call, for_loop, full, iota, where, while_loop

_MOST_SWEEPS = 60  # Convergence is quadratic, and takes about ten.


class _Rotation(NamedTuple):
    """Column `j` gains `shrink[j]` of itself and `mix[j]` of its partner. Both are rows."""

    partners: Expr
    shrink: Expr
    mix: Expr

    def of_columns(self, x: Expr) -> Expr:
        return x + (self.mix * m.take(x, self.partners, -1) + self.shrink * x)

    def of_rows(self, x: Expr) -> Expr:
        return x + (self.mix.adjoint * m.take(x, self.partners, -2) + self.shrink.transposed * x)


def _rotation(partners: Expr, is_needed: Expr, gap: Expr, coupling: Expr) -> _Rotation:
    """The least that diagonalises each `[[a, conj(coupling)], [coupling, a + gap]]`.

    The column's own element is `a`. Partners must be given opposite gaps and conjugate couplings.
    """
    gap, coupling = where(is_needed, gap, 1), where(is_needed, coupling, 0)
    spread = call("sqrt", gap * gap + 4 * m.squared(coupling))
    cosine = call("sqrt", 0.5 + 0.5 * abs(gap) / spread)
    is_lower = where(gap == 0, iota(partners.shape[0], I32) < partners, gap > 0)
    mix = coupling * (where(is_lower, -1, gap.like(1)) / (spread * cosine))
    return _Rotation(partners, -m.squared(mix) / (1 + cosine), mix)


def _sweep(n: int, rotate: Callable[..., list[Expr]], *state: Expr) -> list[Expr]:
    """Applies `rotate(partners, *state)` for each round. With an odd `n`, one column rests."""
    rounds, own = n - 1 + n % 2, iota(n, I32)

    def play(number: Expr, *state: Expr) -> list[Expr]:
        number = number.astype(I32)
        other = number + number - own
        other = where(other < 0, other + rounds, where(other >= rounds, other - rounds, other))
        if n % 2 == 0:
            other = where(own == rounds, number, where(own == number, rounds, other))
        return rotate(other, *state)

    return for_loop(rounds, play, *state)


def _until_converged(sweep: Callable[..., list[Expr]], *state: Expr) -> list[Expr]:
    """Repeats a sweep, which first gives whether each matrix needs another.

    The first of the state is NaN for any matrix that still does at the end.
    """

    def step(_: Expr, count: Expr, __: Expr, *state: Expr) -> list[Expr]:
        is_open, *after = sweep(*state)
        return [m.any_at_all(is_open) & (count < _MOST_SWEEPS), count + 1, is_open, *after]

    start = full(True, (), BOOL), full(1, (), I32), m.for_each_matrix(state[0], True)
    _, _, is_open, first, *rest = while_loop(step, *start, *state)
    return [m.poisoned(is_open, first), *rest]


def _matters(coupling: Expr, own: Expr, other: Expr) -> Expr:
    """Whether an element off the diagonal is above the rounding error of its two on it."""
    unit = m.epsilon(own) ** 2
    return m.squared(coupling) > unit * call("maximum", abs(own * other), unit)


def _basis(x: Expr, wanted: bool) -> list[Expr]:
    n = x.shape[-1]
    return [m.identity((*x.shape[:-2], n, n), x.dtype)] if wanted else []


def heevd(a: Expr, *, vectors: bool) -> list[Expr]:
    """The eigenvalues of Hermitian matrices as ascending rows, and perhaps the eigenvectors."""
    n, rows, columns = a.shape[-1], m.row_numbers(a), m.column_numbers(a)

    def rotate(partners: Expr, a: Expr, *basis: Expr) -> list[Expr]:
        own, values = iota(n, I32), m.diagonal(a).real
        low, high = call("minimum", own, partners), call("maximum", own, partners)
        lower, others = m.take(m.flattened(a), high * n + low, -1), m.take(values, partners, -1)
        is_needed = _matters(lower, values, others) & (own != partners)
        turn = _rotation(
            partners, is_needed, others - values, where(own < partners, lower, lower.conj())
        )
        rotated = where(is_needed & (rows == partners), 0, turn.of_rows(turn.of_columns(a)))
        return [rotated, *map(turn.of_columns, basis)]

    def sweep(*state: Expr) -> list[Expr]:
        a, *basis = _sweep(n, rotate, *state)
        values = m.diagonal(a).real
        is_open = _matters(a, values, values.transposed) & (rows > columns)
        return [is_open.reduce("max", -2, -1), a, *basis]

    a, *basis = _until_converged(sweep, a, *_basis(a, vectors))
    values = m.diagonal(a).real
    return m.sorted_columns(values, values, *basis)


def gesdd(a: Expr, *, vectors: bool, complete: bool) -> list[Expr]:
    """For matrices that are not wide: the singular values as descending rows, and `U` and `V`.

    The columns are rotated until they are orthogonal. `U` is their QR factor, and so is
    orthonormal also where a column is zero.
    """
    *_, height, n = a.shape
    unit, own = m.epsilon(a), iota(n, I32)

    def rotate(partners: Expr, has_turned: Expr, a: Expr, *basis: Expr) -> list[Expr]:
        sizes, coupling = m.squared(a).sum(-2), (m.take(a, partners, -1).conj() * a).sum(-2)
        others, total = m.take(sizes, partners, -1), sizes + m.take(sizes, partners, -1)
        # Each of a pair sums in its own order, and they must agree exactly.
        coupling = where(own < partners, coupling, m.take(coupling, partners, -1).conj()) / total
        is_visible = (call("minimum", sizes, others) > unit**3) & (own != partners)
        is_needed = is_visible & (
            m.squared(coupling) > unit**2 * height**0.5 * (sizes / total) * (others / total)
        )
        turn = _rotation(partners, is_needed, (others - sizes) / total, coupling)
        return [has_turned | is_needed.reduce("max", -1), *map(turn.of_columns, (a, *basis))]

    def sweep(*state: Expr) -> list[Expr]:
        return _sweep(n, rotate, m.for_each_matrix(a, False), *state)

    a, *basis = _until_converged(sweep, a, *_basis(a, vectors))
    values = m.column_norms(a)
    if not vectors:
        return m.sorted_columns(-values, values)
    values, a, v = m.sorted_columns(-values, values, a, *basis)
    q, r = geqrf(a, complete=complete)
    return [values, q * m.widened_phases(m.diagonal(r), q), v]
