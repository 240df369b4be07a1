"""The direct factorisations in array operations, named for the LAPACK routines that they stand for.

Each is a loop over the columns, whose every pass updates whole matrices under a mask. So one body
serves a batch of any size, or each vector lane or thread that has a small matrix to itself.
"""

from gpudsl.base.dtypes import I32
from gpudsl.graph import matrices as m
from gpudsl.graph.expressions import Expr, call, concatenate, for_loop, full, where


def _eliminated(a: Expr) -> list[Expr]:
    """Gaussian elimination with partial pivoting, and whether the number of swaps is odd.

    `a` may have more columns than rows. The multipliers are left below the diagonal.
    """
    rows, columns = m.row_numbers(a), m.column_numbers(a)

    def eliminate(k: Expr, a: Expr, is_odd: Expr) -> list[Expr]:
        column, row, k = m.take(a, k, -1), m.take(a, k, -2), k.astype(I32)
        best = where(rows >= k, m.magnitude(column), -1).reduce("argmax", -2).astype(I32)
        is_pivot = rows == best
        pivot_row = where(is_pivot, a, 0).sum(-2)
        pivot = m.take(pivot_row, k, -1)
        factors = where(pivot == 0, 0, where(is_pivot, m.take(row, k, -1), column) / pivot)
        swapped = where(is_pivot, row, a)
        below = where(
            columns > k, swapped - factors * pivot_row, where(columns == k, factors, swapped)
        )
        return [where(rows > k, below, where(rows == k, pivot_row, a)), is_odd != (best != k)]

    return for_loop(a.shape[-2], eliminate, a, m.for_each_matrix(a, False))


def getrf(a: Expr) -> list[Expr]:
    """The packed LU factors of `a` or of its transpose, and whether the permutation is odd."""
    return _eliminated(a)


def gesv(a: Expr, b: Expr) -> list[Expr]:
    """The factors that `getrf` gives, and the solution of `a @ x == b` if there is one."""
    n, rows = a.shape[-1], m.row_numbers(a)
    both, _ = _eliminated(concatenate([a, b], -1))

    def substitute(done: Expr, x: Expr) -> list[Expr]:
        column = m.take(both, k := (n - 1 - done).astype(I32), -1)
        row = m.take(x, k, -2) / m.take(column, k, -2)
        return [where(rows < k, x - column * row, where(rows == k, row, x))]

    return [both[..., :n], *for_loop(n, substitute, both[..., n:])]


def potrf(a: Expr) -> list[Expr]:
    """The Cholesky factor, below any upper triangle. If there is none, its diagonal has NaN."""
    rows, columns = m.row_numbers(a), m.column_numbers(a)

    def eliminate(k: Expr, a: Expr) -> list[Expr]:
        column, k = m.take(a, k, -1), k.astype(I32)
        pivot = m.take(column, k, -2).real
        root = m.poisoned(pivot <= 0, call("sqrt", pivot))
        factors = where(rows == k, root, column / root)
        return [where(columns > k, a - factors * factors.adjoint, where(columns == k, factors, a))]

    return for_loop(a.shape[-1], eliminate, a)


def geqrf(a: Expr, *, complete: bool) -> list[Expr]:
    """`Q` and `R` by Householder reflections. `R` may hold anything below its diagonal."""
    *batch, height, width = a.shape
    count, rows = min(height, width), m.row_numbers(a)
    blank = full(0, (*batch, height, count), a.dtype)

    def reflected(x: Expr, vector: Expr, weight: Expr) -> Expr:
        return x - vector * ((vector.conj() * x).sum(-2) * weight)

    def eliminate(k: Expr, r: Expr, vectors: Expr, weights: Expr) -> list[Expr]:
        k = k.astype(I32)
        column = where(rows >= k, m.take(r, k, -1), 0)
        column = column * (1 / m.power_of_two_near(m.magnitude(column).reduce("max", -2)))
        norm, head = call("sqrt", m.squared(column).sum(-2)), m.take(column, k, -2)
        vector = where(rows == k, head + m.phase(head) * norm, column)
        weight = where(norm == 0, 0, 1 / (norm * (norm + abs(head))))
        is_own = m.column_numbers(blank) == k
        kept = where(is_own, vector, vectors), where(is_own, weight, weights)
        return [reflected(r, vector, weight), *kept]

    r, vectors, weights = for_loop(count, eliminate, a, blank, blank[..., :1, :].real)

    def accumulate(done: Expr, q: Expr) -> list[Expr]:
        return [reflected(q, *(m.take(x, count - 1 - done, -1) for x in (vectors, weights)))]

    kept = height if complete else count
    start = m.identity((*batch, height, kept), a.dtype)
    return [*for_loop(count, accumulate, start), r[..., :kept, :]]
