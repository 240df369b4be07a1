"""The composites of linear algebra, each on a batch of float32, float64 or complex matrices.

Each calls one of the `ROUTINES`, which a library may compute in its place, and then gives the
result the form that every interpreter must: its signs and order, NaN for a matrix that is not
finite, and a flag for one that has no such factor.
"""

import functools
from collections.abc import Callable

from gpudsl.base.dtypes import BOOL, F32, F64, complex_dtype, real_dtype
from gpudsl.base.errors import require
from gpudsl.graph import elimination, jacobi, node
from gpudsl.graph import matrices as m
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.expressions import Composite, Expr, call, concatenate, full, where

NO_EIGENSOLVER = (
    "eig and eigvals need LAPACK or cuSOLVER: use eigh if the matrix is Hermitian, or run them on "
    "llvm with the lapack extra, on cuda with cuSOLVER, or on cpu or jax"
)


def _per_matrix(x: Expr) -> Expr:
    return x[..., 0, 0]


def solve(composite: Composite, a: Expr, b: Expr) -> list[Expr]:
    """`x` such that `a @ x == b`, and whether `a` is singular, in which case `x` is NaN.

    It is if a pivot is no larger than the rounding error of what was subtracted from it.
    """
    require(
        b.shape[:-1] == a.shape[:-1] and b.dtype == a.dtype, "solve takes a right side that fits"
    )
    factors, x = composite("gesv", a, b)
    sizes, is_bad = m.magnitude(factors), m.is_not_finite(a)
    terms = where(
        m.column_numbers(a) < m.row_numbers(a), sizes * m.epsilon(a) * sizes.transposed, 0
    )
    is_lost = m.magnitude(m.diagonal(factors)).transposed <= terms.sum(-1)
    is_singular = is_lost.reduce("max", -2) & ~is_bad
    return [m.poisoned(is_bad | is_singular | m.is_not_finite(b, -2), x), _per_matrix(is_singular)]


def solution(composite: Composite, a: Expr, b: Expr) -> list[Expr]:
    """The first result of `solve`, for derivatives. So a column of zeros wins over NaN."""
    return [where((b == 0).reduce("min", -2), 0, composite("solve", a, b)[0])]


def pivots(composite: Composite, a: Expr) -> list[Expr]:
    """The pivots of an LU factorisation, signed so that their product is the determinant."""
    factors, is_odd = composite("getrf", a)
    row = m.diagonal(factors)
    signed = where(is_odd & (m.column_numbers(a) == 0), -row, row)
    return [m.poisoned(m.is_not_finite(a), signed)[..., 0, :]]


def det(composite: Composite, a: Expr) -> list[Expr]:
    """The determinant. A product of reals overflows only if its value does."""
    (row,) = composite("pivots", a)
    return [(m.phase(row).reduce("prod", -1) * abs(row).reduce("prod", -1))[..., 0] + 0.0]


def slogdet(composite: Composite, a: Expr) -> list[Expr]:
    """The sign of the determinant, and the logarithm of its absolute value."""
    (row,) = composite("pivots", a)
    return [
        call("sign", row).reduce("prod", -1)[..., 0] + 0.0,
        call("log", abs(row)).sum(-1)[..., 0],
    ]


def cholesky(composite: Composite, a: Expr) -> list[Expr]:
    """The lower factor, from the lower triangle, and whether `a` is not positive definite."""
    is_lower, (factor,) = m.column_numbers(a) <= m.row_numbers(a), composite("potrf", a)
    is_bad, has_failed = m.is_not_finite(where(is_lower, a, 0)), m.is_not_finite(m.diagonal(factor))
    lower = where(is_lower, m.poisoned(is_bad | has_failed, factor), 0)
    return [lower, _per_matrix(has_failed & ~is_bad)]


def qr(composite: Composite, a: Expr, *, complete: bool) -> list[Expr]:
    """`Q`, and `R` with a real diagonal that is not negative."""
    scaled, scale, is_bad = m.equilibrated(a)
    q, r = composite("geqrf", scaled, complete=complete)
    phases = m.widened_phases(m.diagonal(r), q)
    rows, columns = m.row_numbers(r), m.column_numbers(r)
    r = r * phases.adjoint * scale + 0.0
    r = m.poisoned(is_bad, where(rows == columns, r.real, r))
    return [m.poisoned(is_bad, q * phases + 0.0), where(rows <= columns, r, 0)]


def eigh(composite: Composite, a: Expr, *, vectors: bool) -> list[Expr]:
    """From the lower triangle: the ascending eigenvalues, and perhaps a column for each."""
    scaled, scale, is_bad = m.equilibrated(m.hermitian(a))
    values, *basis = composite("heevd", scaled, vectors=vectors)
    results = values * scale + 0.0, *(m.in_phase(x)[0] for x in basis)
    values, *basis = (m.poisoned(is_bad, x) for x in results)
    return [values[..., 0, :], *basis]


def svd(composite: Composite, a: Expr, *, vectors: bool, complete: bool) -> list[Expr]:
    """The descending singular values, and perhaps `U` and `Vh`."""
    (scaled, scale, is_bad), is_wide = m.equilibrated(a), a.shape[-2] < a.shape[-1]
    tall = scaled.adjoint if is_wide else scaled
    values, *bases = composite("gesdd", tall, vectors=vectors, complete=complete)
    if bases:
        (u, phases), v, count = m.in_phase(bases[is_wide]), bases[not is_wide], values.shape[-1]
        paired = v[..., :count] * phases[..., :count].conj() + 0.0
        spare = m.in_phase(v[..., count:])[:1] if v.shape[-1] > count else ()
        bases = [u, concatenate([paired, *spare], -1).adjoint]
    values, *bases = (m.poisoned(is_bad, x) for x in (values * scale, *bases))
    return [values[..., 0, :], *bases]


def eig(composite: Composite, a: Expr, *, vectors: bool) -> list[Expr]:
    """The complex eigenvalues in the order of a sort, and perhaps a unit column for each."""
    scaled, scale, is_bad = m.equilibrated(a)
    values, *basis = composite("geev", scaled, vectors=vectors)
    last = len(a.shape) - 1
    order = Expr(node.argsort(values.node, last))

    def in_order(x: Expr) -> Expr:
        return Expr(node.gather_along(x.node, order.broadcast(*x.shape).node, last))

    results = in_order(values) * scale, *(m.in_phase(in_order(x))[0] for x in basis)
    values, *basis = (m.poisoned(is_bad, x) for x in results)
    return [values[..., 0, :], *basis]


def geev(a: Expr, *, vectors: bool) -> list[Expr]:
    """The eigenvalues as rows, and perhaps unit columns. It fails, unless a library claims it."""
    flag = s.Variable(0, BOOL)
    body = s.If(flag, (s.Fail(s.Reason("", NO_EIGENSOLVER)),)), s.Return((flag,))
    program = s.Program((s.Function("eig", (flag,), (BOOL,), body),))
    nothing = Expr(node.run(program, (), [full(True, (), BOOL).node])[0]).astype(
        complex_dtype(a.dtype)
    )
    return [
        nothing.broadcast(*a.shape[:-2], n, a.shape[-1]) for n in (1, a.shape[-1])[: 1 + vectors]
    ]


def _checked(*functions: Callable[..., list[Expr]]) -> list[Callable[..., list[Expr]]]:
    """The functions, which first check their operands and attributes. Those may be a file's."""

    def checked(
        f: Callable[..., list[Expr]], *operands: object, **attributes: object
    ) -> list[Expr]:
        xs = [x for x in operands if isinstance(x, Expr)]
        fits = all(x.shape[1:] and all(x.shape) and real_dtype(x.dtype) in (F32, F64) for x in xs)
        fits = fits and all(type(x) is bool for x in attributes.values())
        may_be_oblong = f in (qr, svd, elimination.geqrf, jacobi.gesdd)
        require(
            fits and (may_be_oblong or len(set(xs[0].shape[-2:])) == 1),
            f"{f.__name__} takes matrices",
        )
        return f(*operands, **attributes)

    return [functools.wraps(f)(functools.partial(checked, f)) for f in functions]


# Those that tensors are made of, those that only they call, and those that call nothing.
PUBLIC = _checked(solve, solution, det, slogdet, cholesky, qr, eigh, svd, eig)
PRIVATE = _checked(pivots)
_DIRECT = elimination.getrf, elimination.gesv, elimination.potrf, elimination.geqrf
ROUTINES = _checked(*_DIRECT, jacobi.heevd, jacobi.gesdd, geev)
