"""The kernels of `applied` as plain loops for Numba.

Inner loops count from 0 over slices, since an index that may be negative stops vectorisation.
"""

import math

import numpy as np
from numba import prange

from benchmarks.loops.cases import Array


def edit_distance(a: Array, b: Array) -> Array:
    n, m, backwards = len(a), len(b), b[::-1].copy()
    diagonals = np.zeros((3, n + 1), np.int32)
    for d in range(1, n + m + 1):
        older, old, new = diagonals[(d + 1) % 3], diagonals[(d + 2) % 3], diagonals[d % 3]
        first, last = max(1, d - m), min(n, d - 1)
        x, y = a[first - 1 :], backwards[m - d + first :]
        corner, side, out = older[first - 1 :], old[first - 1 :], new[first:]
        for i in range(last - first + 1):
            gap = np.int32(min(side[i], side[i + 1]) + 1)
            out[i] = min(gap, np.int32(corner[i] + (0 if x[i] == y[i] else 1)))
        new[0] = new[d if d <= n else 0] = d
    return diagonals[(n + m) % 3, n]


def smith_waterman(a: Array, b: Array) -> Array:
    above, row, best = np.zeros(len(b) + 1, np.int32), np.zeros(len(b) + 1, np.int32), a.copy()
    for i in range(len(a)):
        letter = a[i]
        for j in range(len(b)):
            aligned = np.int32(above[j] + (2 if letter == b[j] else -3))
            row[j + 1] = max(aligned, np.int32(above[j + 1] - 2), np.int32(0))
        left = highest = 0
        for j in range(len(b)):
            row[j + 1] = left = max(row[j + 1], left - 2)
            highest = max(highest, left)
        above, row, best[i] = row, above, highest
    return best


def knapsack(weights: Array, values: Array, capacity: int) -> Array:
    old, new = np.zeros(capacity + 1, np.int32), np.zeros(capacity + 1, np.int32)
    for i in range(len(weights)):
        weight, value = min(weights[i], capacity + 1), values[i]
        for room in range(weight):
            new[room] = old[room]
        left, out = old[weight:], new[weight:]
        for room in range(len(out)):
            out[room] = max(left[room], np.int32(old[room] + value))
        old, new = new, old
    return old


def floyd_warshall(lengths: Array) -> Array:
    d = lengths.copy()
    for k in range(len(d)):
        onward = d[k].copy()
        for i in prange(len(d)):
            row, first = d[i], d[i, k]
            for j in range(len(row)):
                row[j] = min(row[j], np.int32(first + onward[j]))
    return d


def viterbi(transition: Array, emission: Array, observed: Array) -> tuple[Array, ...]:
    length, states = len(observed), len(transition)
    score, best = emission[observed[0]].copy(), np.empty(states)
    came_from, source = np.zeros((length, states), np.int32), np.empty(states, np.int64)
    for t in range(1, length):
        for j in range(states):
            best[j], source[j] = score[0] + transition[0, j], 0
        for i in range(1, states):
            so_far = score[i]
            for j in range(states):
                path, record, holder = so_far + transition[i, j], best[j], source[j]
                best[j], source[j] = max(path, record), i if path > record else holder
        emitted = emission[observed[t]]
        for j in range(states):
            score[j], came_from[t, j] = best[j] + emitted[j], source[j]
    route = np.empty(length, np.int32)
    route[-1] = score.argmax()
    for t in range(length - 1, 0, -1):
        route[t - 1] = came_from[t, route[t]]
    return route, score.max()


def cholesky(a: Array) -> Array:
    lower = np.zeros(a.shape)
    for k in range(len(a)):
        square = a[k, k]
        for j in range(k):
            square -= lower[k, j] ** 2
        lower[k, k] = diagonal = math.sqrt(square)
        for i in prange(k + 1, len(a)):
            total = 0.0
            for j in range(k):
                total += lower[i, j] * lower[k, j]
            lower[i, k] = (a[i, k] - total) / diagonal
    return lower


def gram_schmidt(a: Array) -> tuple[Array, ...]:
    m, n = a.shape
    columns, r = a.T.copy(), np.zeros((n, n))
    for k in range(n):
        direction, square = columns[k], 0.0
        for i in range(m):
            square += direction[i] ** 2
        r[k, k] = length = math.sqrt(square)
        for i in range(m):
            direction[i] /= length
        for j in prange(k + 1, n):
            column, share = columns[j], 0.0
            for i in range(m):
                share += direction[i] * column[i]
            for i in range(m):
                column[i] -= share * direction[i]
            r[k, j] = share
    return columns.T.copy(), r


def lu_pivoted(a: Array) -> tuple[Array, ...]:
    m, n, order = a.copy(), len(a), np.arange(len(a))
    for k in range(n):
        p = k
        for i in range(k + 1, n):
            if abs(m[i, k]) > abs(m[p, k]):
                p = i
        for j in range(n):
            m[k, j], m[p, j] = m[p, j], m[k, j]
        order[k], order[p] = order[p], order[k]
        pivot, pivot_row = m[k, k], m[k, k + 1 :]
        for i in prange(k + 1, n):
            multiplier, row = m[i, k] / pivot, m[i, k + 1 :]
            m[i, k] = multiplier
            for j in range(len(row)):
                row[j] -= multiplier * pivot_row[j]
    return m, order


def vertical_advection(field: Array, wind: Array) -> Array:
    """The columns of a plane go together, so that their divisions overlap."""
    rows, columns, depth = field.shape
    out = np.empty(field.shape)
    for i in prange(rows):
        f, w, c, d = field[i], wind[i], np.empty((depth, columns)), np.empty((depth, columns))
        for j in range(columns):
            c[0, j], d[0, j] = (0.25 * w[j, 0] - 0.5) / 2, f[j, 0] / 2
        for k in range(depth - 1):
            for j in range(columns):
                below, above = -0.25 * w[j, k + 1] - 0.5, 0.25 * w[j, k + 1] - 0.5
                scale = 1 / (2 - below * c[k, j])
                c[k + 1, j], d[k + 1, j] = above * scale, (f[j, k + 1] - below * d[k, j]) * scale
        for k in range(depth - 2, -1, -1):
            factor, here, solved = c[k], d[k], d[k + 1]
            for j in range(columns):
                here[j] -= factor[j] * solved[j]
        for j in range(columns):
            for k in range(depth):
                out[i, j, k] = d[k, j]
    return out


def deriche(image: Array) -> Array:
    rows, columns = image.shape
    a0, a1, a2, a3 = np.float32(0.25), np.float32(-0.06), np.float32(0.16), np.float32(-0.05)
    b1, b2, zero = np.float32(0.9), np.float32(-0.2), np.float32(0)
    across, out = np.empty_like(image), np.empty_like(image)
    for i in prange(rows):
        x, y = image[i], across[i]
        y[0] = y[1] = y1 = y2 = zero
        for j in range(columns - 2):
            y1, y2 = a0 * x[j + 2] + a1 * x[j + 1] + b2 * y2 + b1 * y1, y1
            y[j + 2] = y1
        y1 = y2 = zero
        for j in range(columns - 3, -1, -1):
            y1, y2 = a2 * x[j + 1] + a3 * x[j + 2] + b2 * y2 + b1 * y1, y1
            y[j] += y1
    for strip in prange((columns + 511) // 512):
        low, high = 512 * strip, min(512 * strip + 512, columns)
        for j in range(low, high):
            out[0, j] = out[1, j] = zero
        for i in range(rows - 2):
            x0, x1 = across[i + 2, low:high], across[i + 1, low:high]
            new, old, older = out[i + 2, low:high], out[i + 1, low:high], out[i, low:high]
            for j in range(len(new)):
                new[j] = a0 * x0[j] + a1 * x1[j] + b1 * old[j] + b2 * older[j]
        last, before = np.zeros(high - low, np.float32), np.zeros(high - low, np.float32)
        for i in range(rows - 3, -1, -1):
            x1, x2, total = across[i + 1, low:high], across[i + 2, low:high], out[i, low:high]
            for j in range(len(total)):
                up = a2 * x1[j] + a3 * x2[j] + b1 * last[j] + b2 * before[j]
                last[j], before[j] = up, last[j]
                total[j] += up
    return out


def lorenz(start: Array, dt: float, steps: int) -> Array:
    def slope(x, y, z):
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    x, y, z = start
    path = np.empty((steps, 3))
    for t in range(steps):
        x1, y1, z1 = slope(x, y, z)
        x2, y2, z2 = slope(x + dt / 2 * x1, y + dt / 2 * y1, z + dt / 2 * z1)
        x3, y3, z3 = slope(x + dt / 2 * x2, y + dt / 2 * y2, z + dt / 2 * z2)
        x4, y4, z4 = slope(x + dt * x3, y + dt * y3, z + dt * z3)
        x += dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4)
        y += dt / 6 * (y1 + 2 * y2 + 2 * y3 + y4)
        z += dt / 6 * (z1 + 2 * z2 + 2 * z3 + z4)
        path[t, 0], path[t, 1], path[t, 2] = x, y, z
    return path


def oscillators(
    position: Array, velocity: Array, damping: Array, dt: float, steps: int
) -> tuple[Array, ...]:
    """A block of oscillators takes all of its steps while it is in the cache."""

    def slope(x, v, mu):
        return v, mu * (1 - x * x) * v - x

    position, velocity = position.copy(), velocity.copy()
    for block in prange((len(position) + 255) // 256):
        low, high = 256 * block, 256 * block + 256
        xs, vs, mus = position[low:high], velocity[low:high], damping[low:high]
        for _ in range(steps):
            for i in range(len(xs)):
                x, v, mu = xs[i], vs[i], mus[i]
                x1, v1 = slope(x, v, mu)
                x2, v2 = slope(x + dt / 2 * x1, v + dt / 2 * v1, mu)
                x3, v3 = slope(x + dt / 2 * x2, v + dt / 2 * v2, mu)
                x4, v4 = slope(x + dt * x3, v + dt * v3, mu)
                xs[i] = x + dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4)
                vs[i] = v + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
    return position, velocity


def cavity_pressure(pressure: Array, source: Array, sweeps: int) -> Array:
    old, new = pressure.copy(), pressure.copy()
    rows, columns = pressure.shape
    for _ in range(sweeps):
        for i in prange(rows - 2):
            s, c, n, b, out = old[i], old[i + 1], old[i + 2], source[i + 1], new[i + 1]
            for j in range(columns - 2):
                out[j + 1] = (c[j] + c[j + 2] + s[j + 1] + n[j + 1] - b[j + 1]) * 0.25
            out[0], out[-1] = out[1], out[-2]
        for j in range(columns):
            new[0, j], new[-1, j] = new[1, j], 0.0
        old, new = new, old
    return old


def gray_scott(u: Array, v: Array, steps: int) -> tuple[Array, ...]:
    def react(u, v, around_u, around_v):
        reaction = u * v * v
        du = 0.16 * (around_u - 4 * u) - reaction + 0.04 * (1 - u)
        dv = 0.08 * (around_v - 4 * v) + reaction - 0.1 * v
        return u + 0.5 * du, v + 0.5 * dv

    rows, columns = u.shape
    u, v, new_u, new_v = u.copy(), v.copy(), np.empty_like(u), np.empty_like(v)
    for _ in range(steps):
        for i in prange(rows):
            south, north = np.int64(i) - 1, (np.int64(i) + 1) % rows
            us, uc, un, vs, vc, vn = u[south], u[i], u[north], v[south], v[i], v[north]
            out_u, out_v = new_u[i], new_v[i]
            for j in range(columns - 2):
                around_u = us[j + 1] + un[j + 1] + uc[j] + uc[j + 2]
                around_v = vs[j + 1] + vn[j + 1] + vc[j] + vc[j + 2]
                out_u[j + 1], out_v[j + 1] = react(uc[j + 1], vc[j + 1], around_u, around_v)
            for j in range(-1, 1):
                around_u = us[j] + un[j] + uc[j - 1] + uc[j + 1]
                around_v = vs[j] + vn[j] + vc[j - 1] + vc[j + 1]
                out_u[j], out_v[j] = react(uc[j], vc[j], around_u, around_v)
        u, v, new_u, new_v = new_u, new_v, u, v
    return u, v


def heat_3d(block: Array, steps: int) -> Array:
    old, new = block.copy(), block.copy()
    for _ in range(2 * steps):
        for i in prange(block.shape[0] - 2):
            for j in range(block.shape[1] - 2):
                c, out = old[i + 1, j + 1], new[i + 1, j + 1]
                w, e, s, n = old[i, j + 1], old[i + 2, j + 1], old[i + 1, j], old[i + 1, j + 2]
                for k in range(block.shape[2] - 2):
                    around = w[k + 1] + e[k + 1] + s[k + 1] + n[k + 1] + c[k] + c[k + 2]
                    out[k + 1] = c[k + 1] + 0.125 * (around - 6 * c[k + 1])
        old, new = new, old
    return old


def jacobi_1d(rod: Array, sweeps: int) -> Array:
    old, new = rod.copy(), rod.copy()
    for _ in range(sweeps):
        for i in range(len(rod) - 2):
            new[i + 1] = (old[i] + old[i + 1] + old[i + 2]) * (1 / 3)
        old, new = new, old
    return old


def gru(inputs: Array, input_weights: Array, state_weights: Array, bias: Array) -> Array:
    length, n, one = len(inputs), len(state_weights), np.float32(1)
    h, states = np.zeros(n, np.float32), np.empty((length, n), np.float32)
    fed, held = np.empty_like(bias), np.empty_like(bias)
    for t in range(length):
        for j in range(3 * n):
            fed[j], held[j] = bias[j], 0
        for i in range(len(input_weights)):
            x = inputs[t, i]
            for j in range(3 * n):
                fed[j] += x * input_weights[i, j]
        for i in range(n):
            x = h[i]
            for j in range(3 * n):
                held[j] += x * state_weights[i, j]
        for j in range(n):
            reset = one / (one + math.exp(-(fed[j] + held[j])))
            keep = one / (one + math.exp(-(fed[n + j] + held[n + j])))
            candidate = math.tanh(fed[2 * n + j] + reset * held[2 * n + j])
            states[t, j] = h[j] = keep * h[j] + (one - keep) * candidate
    return states


def conjugate_gradients(source: Array, steps: int) -> Array:
    rows, columns = source.shape
    x, residual, image = np.zeros(source.shape), source.copy(), np.empty(source.shape)
    direction = np.zeros((rows + 2, columns + 2))
    error, turn = (source**2).sum(), 0.0
    for _ in range(steps):
        for i in prange(rows):
            c, r = direction[i + 1], residual[i]
            for j in range(columns):
                c[j + 1] = r[j] + turn * c[j + 1]
        curvature = 0.0
        for i in prange(rows):
            s, c, n, out, total = direction[i], direction[i + 1], direction[i + 2], image[i], 0.0
            for j in range(columns):
                bent = 4 * c[j + 1] - (c[j] + c[j + 2] + s[j + 1] + n[j + 1])
                out[j] = bent
                total += c[j + 1] * bent
            curvature += total
        length, new_error = error / curvature, 0.0
        for i in prange(rows):
            c, r, solution, out, total = direction[i + 1], residual[i], x[i], image[i], 0.0
            for j in range(columns):
                solution[j] += length * c[j + 1]
                r[j] -= length * out[j]
                total += r[j] ** 2
            new_error += total
        error, turn = new_error, new_error / error
    return x


def escape_time(real: Array, imaginary: Array, limit: int) -> Array:
    counts = np.empty((len(imaginary), len(real)), np.int32)
    for i in prange(len(imaginary)):
        for j in range(len(real)):
            x, y, count = 0.0, 0.0, 0
            while count < limit and x * x + y * y <= 4:
                x, y, count = x * x - y * y + real[j], 2 * x * y + imaginary[i], count + 1
            counts[i, j] = count
    return counts
