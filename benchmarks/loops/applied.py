"""More kernels with a loop: dynamic programming, factorisations, sweeps, ODEs, stencils, solvers.

Each is written as a user of JAX would write it, and not for any one compiler.
"""

from typing import Any

import numpy as np

from benchmarks.loops.cases import MID, Array, Cases, dominant, integers, neighbours, noise

KERNELS = Cases()


@KERNELS.case(lambda n=7000: integers(0, 4, n, n + n // 7))
def edit_distance(xp: Any, a: Array, b: Array) -> Array:
    """Levenshtein's distance, by the anti-diagonals of its table. Cell i of one is in row i."""
    n, m = a.shape[0], b.shape[0]
    i = xp.arange(1, n + 1)

    def next_diagonal(d, diagonals):
        older, old = diagonals
        differ = a != b[xp.clip(d - i - 1, 0, m - 1)]
        best = xp.minimum(xp.minimum(old[:-1], old[1:]) + 1, older[:-1] + differ)
        edge = d.astype(xp.int32)
        return old, xp.concatenate([edge[None], xp.where(i < d, best, edge)])

    start = xp.zeros(n + 1, dtype=xp.int32)
    return xp.fori_loop(1, n + m + 1, next_diagonal, (start, start))[1][n]


@KERNELS.case(lambda n=2500: integers(0, 4, n, n + n // 5))
def smith_waterman(xp: Any, a: Array, b: Array) -> Array:
    """The score of the best local alignment that ends at each letter of `a`, a row at a time."""
    n, m = a.shape[0], b.shape[0]

    def next_row(i, state):
        above, best = state
        aligned = above[:-1] + xp.where(a[i] == b, 2, -3).astype(xp.int32)
        row = above.at[1:].set(xp.maximum(xp.maximum(aligned, above[1:] - 2), 0))

        def extend_gap(j, row):
            return row.at[j].set(xp.maximum(row[j], row[j - 1] - 2))

        row = xp.fori_loop(1, m + 1, extend_gap, row)
        return row, best.at[i].set(row.max())

    return xp.fori_loop(0, n, next_row, (xp.zeros(m + 1, dtype=xp.int32), xp.zeros_like(a)))[1]


@KERNELS.case(lambda n=2400: (*integers(1, n // 2, n, n), 25 * n))
def knapsack(xp: Any, weights: Array, values: Array, capacity: int) -> Array:
    """The best value for each capacity, with each item taken at most once."""
    room = xp.arange(capacity + 1)

    def offer(i, best):
        taken = best[xp.maximum(room - weights[i], 0)] + values[i]
        return xp.where(room >= weights[i], xp.maximum(best, taken), best)

    return xp.fori_loop(0, weights.shape[0], offer, xp.zeros(capacity + 1, dtype=values.dtype))


@KERNELS.case(lambda n=500: integers(1, 1000, (n, n)))
def floyd_warshall(xp: Any, lengths: Array) -> Array:
    def through(k, d):
        return xp.minimum(d, d[:, k, None] + d[k])

    return xp.fori_loop(0, lengths.shape[0], through, lengths)


@KERNELS.case(lambda n=64: (*noise((n, n), (20, n), low=-1.0), *integers(0, 20, 100 * n)))
def viterbi(xp: Any, transition: Array, emission: Array, observed: Array) -> tuple[Array, ...]:
    """The likeliest states of a hidden Markov model, and their score, from log probabilities."""
    length, states = observed.shape[0], transition.shape[0]

    def forward(t, state):
        score, came_from = state
        paths = score[:, None] + transition
        came_from = came_from.at[t].set(paths.argmax(axis=0).astype(xp.int32))
        return paths.max(axis=0) + emission[observed[t]], came_from

    start = emission[observed[0]], xp.zeros((length, states), dtype=xp.int32)
    score, came_from = xp.fori_loop(1, length, forward, start)

    def backward(back, path):
        t = length - back
        return path.at[t - 1].set(came_from[t, path[t]])

    path = xp.zeros_like(observed).at[-1].set(score.argmax().astype(xp.int32))
    return xp.fori_loop(1, length, backward, path), score.max()


@KERNELS.case(lambda n=700: (dominant(n),))
def cholesky(xp: Any, a: Array) -> Array:
    """The lower factor, a column at a time. What is not yet known is still zero."""
    at = xp.arange(a.shape[0])

    def next_column(k, lower):
        column = a[:, k] - lower @ lower[k]
        return lower.at[:, k].set(xp.where(at >= k, column / xp.sqrt(column[k]), 0.0))

    return xp.fori_loop(0, a.shape[0], next_column, xp.zeros_like(a))


@KERNELS.case(lambda n=400: noise((n + n // 2, n), low=-0.5))
def gram_schmidt(xp: Any, a: Array) -> tuple[Array, ...]:
    """Q and R by the modified method, which takes each new direction out of all later columns."""
    n = a.shape[1]
    at = xp.arange(n)

    def next_column(k, factors):
        q, r = factors
        length = xp.sqrt(q[:, k] @ q[:, k])
        direction = q[:, k] / length
        shares = xp.where(at > k, direction @ q, 0.0)
        q = (q - xp.outer(direction, shares)).at[:, k].set(direction)
        return q, r.at[k].set(shares).at[k, k].set(length)

    return xp.fori_loop(0, n, next_column, (a, xp.zeros((n, n))))


@KERNELS.case(lambda n=500: noise((n, n), low=-0.5))
def lu_pivoted(xp: Any, a: Array) -> tuple[Array, ...]:
    """Both factors in one matrix, and the order of the rows, by partial pivoting."""
    at = xp.arange(a.shape[0])

    def eliminate(k, state):
        m, order = state
        p = xp.argmax(xp.where(at >= k, abs(m[:, k]), -1.0))
        m = m.at[k].set(m[p]).at[p].set(m[k])
        order = order.at[k].set(order[p]).at[p].set(order[k])
        column = xp.where(at > k, m[:, k] / m[k, k], m[:, k])
        trailing = (at[:, None] > k) & (at > k)
        return xp.where(trailing, m - xp.outer(column, m[k]), m).at[:, k].set(column), order

    return xp.fori_loop(0, a.shape[0], eliminate, (a, at))


@KERNELS.case(lambda n=160: noise((n, n, n // 2), (n, n, n // 2), low=-0.5))
def vertical_advection(xp: Any, field: Array, wind: Array) -> Array:
    """An implicit step of advection and diffusion along the last axis, by Thomas's algorithm."""
    depth = field.shape[2]
    below, above = -0.25 * wind - 0.5, 0.25 * wind - 0.5

    def eliminate(k, state):
        c, d = state
        pivot = 2 - below[:, :, k] * c[:, :, k - 1]
        new = (field[:, :, k] - below[:, :, k] * d[:, :, k - 1]) / pivot
        return c.at[:, :, k].set(above[:, :, k] / pivot), d.at[:, :, k].set(new)

    c = xp.zeros_like(field).at[:, :, 0].set(above[:, :, 0] / 2)
    d = xp.zeros_like(field).at[:, :, 0].set(field[:, :, 0] / 2)
    c, d = xp.fori_loop(1, depth, eliminate, (c, d))

    def substitute(back, x):
        k = depth - 1 - back
        return x.at[:, :, k].add(-c[:, :, k] * x[:, :, k + 1])

    return xp.fori_loop(1, depth, substitute, d)


@KERNELS.case(lambda n=1500: noise((n, n + n // 3), dtype=np.float32))
def deriche(xp: Any, image: Array) -> Array:
    """A blur by second-order recursive filters, both ways along the rows and then the columns."""

    def along_rows(x):
        n = x.shape[1]

        def rightwards(j, y):
            fed = 0.25 * x[:, j] - 0.06 * x[:, j - 1]
            return y.at[:, j].set(fed + 0.9 * y[:, j - 1] - 0.2 * y[:, j - 2])

        def leftwards(back, y):
            j = n - 1 - back
            fed = 0.16 * x[:, j + 1] - 0.05 * x[:, j + 2]
            return y.at[:, j].set(fed + 0.9 * y[:, j + 1] - 0.2 * y[:, j + 2])

        rest = xp.zeros_like(x)
        return xp.fori_loop(2, n, rightwards, rest) + xp.fori_loop(2, n, leftwards, rest)

    return along_rows(along_rows(image).T).T


@KERNELS.case(lambda n=400_000: (np.array([1.0, 1.0, 20.0]), 1e-5, n))
def lorenz(xp: Any, start: Array, dt: float, steps: int) -> Array:
    """Every point of one trajectory, by Runge-Kutta. It ends before chaos can magnify rounding."""

    def slope(point):
        x, y, z = point
        return xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def step(t, state):
        point, path = state
        k1 = slope(point)
        k2 = slope(point + dt / 2 * k1)
        k3 = slope(point + dt / 2 * k2)
        k4 = slope(point + dt * k3)
        point = point + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return point, path.at[t].set(point)

    return xp.fori_loop(0, steps, step, (start, xp.zeros((steps, 3))))[1]


@KERNELS.case(lambda n=16384: (*noise(n, n, n), 0.01, 1000))
def oscillators(
    xp: Any, position: Array, velocity: Array, damping: Array, dt: float, steps: int
) -> tuple[Array, ...]:
    """Where each of an ensemble of Van der Pol oscillators ends, by Runge-Kutta."""

    def slope(x, v):
        return v, damping * (1 - x * x) * v - x

    def step(_, state):
        x, v = state
        x1, v1 = slope(x, v)
        x2, v2 = slope(x + dt / 2 * x1, v + dt / 2 * v1)
        x3, v3 = slope(x + dt / 2 * x2, v + dt / 2 * v2)
        x4, v4 = slope(x + dt * x3, v + dt * v3)
        return x + dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4), v + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)

    return xp.fori_loop(0, steps, step, (position, velocity))


@KERNELS.case(lambda n=200: (*noise((n, n), (n, n), low=-0.5), 1000))
def cavity_pressure(xp: Any, pressure: Array, source: Array, sweeps: int) -> Array:
    """Poisson's equation in a lid-driven cavity. The ghost cells are set after each sweep."""

    def sweep(_, p):
        _, w, e, s, n = neighbours(p)
        p = p.at[MID].set((w + e + s + n - source[MID]) * 0.25)
        p = p.at[:, -1].set(p[:, -2])
        p = p.at[0].set(p[1])
        p = p.at[:, 0].set(p[:, 1])
        return p.at[-1].set(0.0)

    return xp.fori_loop(0, sweeps, sweep, pressure)


@KERNELS.case(lambda n=256: (*noise((n, n), (n, n)), 200))
def gray_scott(xp: Any, u: Array, v: Array, steps: int) -> tuple[Array, ...]:
    """Reaction and diffusion on a torus."""

    def laplacian(a):
        return xp.roll(a, 1, 0) + xp.roll(a, -1, 0) + xp.roll(a, 1, 1) + xp.roll(a, -1, 1) - 4 * a

    def step(_, state):
        u, v = state
        reaction = u * v * v
        du = 0.16 * laplacian(u) - reaction + 0.04 * (1 - u)
        dv = 0.08 * laplacian(v) + reaction - 0.1 * v
        return u + 0.5 * du, v + 0.5 * dv

    return xp.fori_loop(0, steps, step, (u, v))


@KERNELS.case(lambda n=80: (*noise((n, n, n)), 30))
def heat_3d(xp: Any, block: Array, steps: int) -> Array:
    """Each step goes from one buffer to the other and back."""

    def diffuse(old, new):
        c = old[1:-1, 1:-1, 1:-1]
        along_x = old[2:, 1:-1, 1:-1] + old[:-2, 1:-1, 1:-1]
        along_y = old[1:-1, 2:, 1:-1] + old[1:-1, :-2, 1:-1]
        along_z = old[1:-1, 1:-1, 2:] + old[1:-1, 1:-1, :-2]
        return new.at[1:-1, 1:-1, 1:-1].set(c + 0.125 * (along_x + along_y + along_z - 6 * c))

    def step(_, buffers):
        a, b = buffers
        b = diffuse(a, b)
        return diffuse(b, a), b

    return xp.fori_loop(0, steps, step, (block, block))[0]


@KERNELS.case(lambda n=8000: (*noise(n), 8000))
def jacobi_1d(xp: Any, rod: Array, sweeps: int) -> Array:
    def sweep(_, u):
        return u.at[1:-1].set((u[:-2] + u[1:-1] + u[2:]) * (1 / 3))

    return xp.fori_loop(0, sweeps, sweep, rod)


def _gru_inputs(n: int = 48) -> tuple[Array, ...]:
    shapes = (128 * n, n // 2), (n // 2, 3 * n), (n, 3 * n), 3 * n
    inputs, *weights = noise(*shapes, dtype=np.float32, low=-0.5)
    return inputs, *(x * np.float32(2 / n**0.5) for x in weights)


@KERNELS.case(_gru_inputs)
def gru(xp: Any, inputs: Array, input_weights: Array, state_weights: Array, bias: Array) -> Array:
    """Every state of a gated recurrent unit."""
    length, n = inputs.shape[0], state_weights.shape[0]

    def step(t, state):
        h, states = state
        fed, held = inputs[t] @ input_weights + bias, h @ state_weights
        gates = 1 / (1 + xp.exp(-(fed[: 2 * n] + held[: 2 * n])))
        reset, keep = gates[:n], gates[n:]
        h = keep * h + (1 - keep) * xp.tanh(fed[2 * n :] + reset * held[2 * n :])
        return h, states.at[t].set(h)

    states = xp.zeros((length, n), dtype=inputs.dtype)
    return xp.fori_loop(0, length, step, (states[0], states))[1]


@KERNELS.case(lambda n=300: (*noise((n, n), low=-0.5), 150))
def conjugate_gradients(xp: Any, source: Array, steps: int) -> Array:
    """Poisson's equation with a border of zeros. The matrix is a stencil."""

    def step(_, state):
        x, residual, direction, error = state
        c, w, e, s, n = neighbours(xp.pad(direction, 1))
        image = 4 * c - (w + e + s + n)
        length = error / (direction * image).sum()
        x, residual = x + length * direction, residual - length * image
        new_error = (residual**2).sum()
        return x, residual, residual + new_error / error * direction, new_error

    start = xp.zeros_like(source), source, source, (source**2).sum()
    return xp.fori_loop(0, steps, step, start)[0]


@KERNELS.case(lambda n=600: (np.linspace(-2.1, 0.7, n), np.linspace(-1.2, 1.3, n), 100))
def escape_time(xp: Any, real: Array, imaginary: Array, limit: int) -> Array:
    """The Mandelbrot set. A mask stops each point that has escaped."""

    def step(_, state):
        x, y, count = state
        inside = x * x + y * y <= 4
        new_x, new_y = x * x - y * y + real, 2 * x * y + imaginary[:, None]
        return xp.where(inside, new_x, x), xp.where(inside, new_y, y), count + inside

    origin = xp.zeros((imaginary.shape[0], real.shape[0]))
    return xp.fori_loop(0, limit, step, (origin, origin, origin.astype(xp.int32)))[2]
