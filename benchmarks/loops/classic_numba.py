"""The kernels of `classic` as plain loops for Numba. Its two matrix products have none."""

import math

import numpy as np
from numba import prange

from benchmarks.loops.cases import Array


def jacobi_2d(plate: Array, sweeps: int) -> Array:
    old, new = plate.copy(), plate.copy()
    for _ in range(sweeps):
        for i in prange(plate.shape[0] - 2):
            s, c, n, out = old[i], old[i + 1], old[i + 2], new[i + 1]
            for j in range(plate.shape[1] - 2):
                out[j + 1] = (c[j + 1] + c[j] + c[j + 2] + n[j + 1] + s[j + 1]) * 0.2
        old, new = new, old
    return old


def fdtd_2d(ex: Array, ey: Array, hz: Array, drive: Array) -> tuple[Array, ...]:
    ex, ey, hz = ex.copy(), ey.copy(), hz.copy()
    rows, columns = hz.shape
    for t in range(len(drive)):
        for j in range(columns):
            ey[0, j] = drive[t]
        for i in prange(rows):
            x, y, h = ex[i], ey[i], hz[i]
            if i > 0:
                below = hz[np.int64(i) - 1]
                for j in range(columns):
                    y[j] -= 0.5 * (h[j] - below[j])
            for j in range(columns - 1):
                x[j + 1] -= 0.5 * (h[j + 1] - h[j])
        for i in prange(rows - 1):
            x, y, above, h = ex[i], ey[i], ey[i + 1], hz[i]
            for j in range(columns - 1):
                h[j] -= 0.7 * ((x[j + 1] - x[j]) + (above[j] - y[j]))
    return ex, ey, hz


def hdiff(field: Array, weight: Array) -> Array:
    rows, columns, depth = weight.shape
    bent, out = np.empty((rows + 2, columns + 2, depth)), np.empty(weight.shape)
    for i in prange(rows + 2):
        for j in range(columns + 2):
            for k in range(depth):
                ring = (
                    field[i + 2, j + 1, k]
                    + field[i, j + 1, k]
                    + field[i + 1, j + 2, k]
                    + field[i + 1, j, k]
                )
                bent[i, j, k] = 4 * field[i + 1, j + 1, k] - ring
    for i in prange(rows):
        for j in range(columns):
            for k in range(depth):
                b, f = bent[i + 1, j + 1, k], field[i + 2, j + 2, k]
                n, s = bent[i + 2, j + 1, k] - b, b - bent[i, j + 1, k]
                e, w = bent[i + 1, j + 2, k] - b, b - bent[i + 1, j, k]
                n = 0.0 if n * (field[i + 3, j + 2, k] - f) > 0 else n
                s = 0.0 if s * (f - field[i + 1, j + 2, k]) > 0 else s
                e = 0.0 if e * (field[i + 2, j + 3, k] - f) > 0 else e
                w = 0.0 if w * (f - field[i + 2, j + 1, k]) > 0 else w
                out[i, j, k] = f - weight[i, j, k] * (n - s + e - w)
    return out


def adi(plate: Array, steps: int) -> Array:
    n = len(plate)
    r = n * n / steps
    u, v, gain, offset = plate.copy(), np.zeros((n, n)), np.zeros((n, n)), np.ones((n, n))
    for _ in range(steps):
        for j in range(n - 2):
            for i in range(n - 2):
                pivot = 1 + r - r * gain[j, i]
                rhs = r / 2 * (u[j + 1, i] + u[j + 1, i + 2]) + (1 - r) * u[j + 1, i + 1]
                gain[j + 1, i], offset[j + 1, i] = r / pivot, (rhs + r * offset[j, i]) / pivot
        for i in range(n - 2):
            v[0, i + 1] = v[n - 1, i + 1] = 1.0
        for j in range(n - 2, 0, -1):
            for i in range(n - 2):
                v[j, i + 1] = gain[j, i] * v[j + 1, i + 1] + offset[j, i]
        for j in range(n - 2):
            for i in range(n - 2):
                pivot = 1 + r - r / 2 * gain[j, i]
                rhs = r * (v[i, j + 1] + v[i + 2, j + 1]) + (1 - 2 * r) * v[i + 1, j + 1]
                gain[j + 1, i], offset[j + 1, i] = (
                    r / 2 / pivot,
                    (rhs + r / 2 * offset[j, i]) / pivot,
                )
        for i in range(n - 2):
            u[i + 1, 0] = u[i + 1, n - 1] = 1.0
        for j in range(n - 2, 0, -1):
            for i in range(n - 2):
                u[i + 1, j] = gain[j, i] * u[i + 1, j + 1] + offset[j, i]
    return u


def seidel_2d(plate: Array, sweeps: int) -> Array:
    u, n = plate.copy(), len(plate)
    for _ in range(sweeps):
        for i in range(n - 2):
            s, c, t = u[i], u[i + 1], u[i + 2]
            for j in range(n - 2):
                known = (
                    s[j] + s[j + 1] + s[j + 2] + t[j] + t[j + 1] + t[j + 2] + c[j + 1] + c[j + 2]
                )
                c[j + 1] = (known + c[j]) / 9
    return u


def crc16(message: Array) -> Array:
    register = 0xFFFF
    for i in range(len(message)):
        register ^= message[i]
        for _ in range(8):
            register = (register >> 1) ^ (-(register & 1) & 0x8408)
    done = register ^ 0xFFFF
    return (done & 0xFF) << 8 | done >> 8


def trisolv(lower: Array, b: Array) -> Array:
    x = np.zeros(len(b))
    for i in range(len(b)):
        total = 0.0
        for j in range(i):
            total += lower[i, j] * x[j]
        x[i] = (b[i] - total) / lower[i, i]
    return x


def lu(a: Array) -> Array:
    m = a.copy()
    for k in range(len(a)):
        pivot_row = m[k, k + 1 :]
        for i in range(k + 1, len(a)):
            m[i, k] /= m[k, k]
            multiplier, row = m[i, k], m[i, k + 1 :]
            for j in range(len(row)):
                row[j] -= multiplier * pivot_row[j]
    return m


def durbin(lags: Array) -> Array:
    y, mirrored, error = np.zeros(len(lags)), np.zeros(len(lags)), 1.0
    for k in range(len(lags)):
        total = lags[k]
        for i in range(k):
            mirrored[i] = y[np.uint64(k - 1 - i)]
            total += lags[i] * mirrored[i]
        reflection = -total / error
        for i in range(k):
            y[i] += reflection * mirrored[i]
        y[k], error = reflection, error * (1 - reflection**2)
    return y


def spmv(starts: Array, columns: Array, entries: Array, x: Array) -> Array:
    y = np.empty(len(starts) - 1)
    for i in prange(len(y)):
        total = 0.0
        for at in range(starts[i], starts[i + 1]):
            total += entries[at] * x[columns[at]]
        y[i] = total
    return y


def nbody(
    mass: Array, position: Array, velocity: Array, dt: float, softening: float, steps: int
) -> Array:
    n, x, v = len(mass), position.T.copy(), velocity.T.copy()
    a, log, depth = np.zeros((3, n)), np.zeros((steps + 1, 2)), np.zeros(n)
    for d in range(3):
        drift = 0.0
        for i in range(n):
            drift += mass[i] * v[d, i] / mass.sum()
        for i in range(n):
            v[d, i] -= drift
    for t in range(steps + 1):
        kick = dt / 2 if t else 0.0
        for d in range(3):
            for i in range(n):
                v[d, i] += a[d, i] * kick
                x[d, i] += v[d, i] * 2 * kick
        for i in prange(n):
            ax = ay = az = well = 0.0
            for j in range(n):
                dx, dy, dz = x[0, j] - x[0, i], x[1, j] - x[1, i], x[2, j] - x[2, i]
                square = dx * dx + dy * dy + dz * dz
                soft = square + softening * softening
                strength = mass[j] / (soft * math.sqrt(soft))
                ax, ay, az = ax + dx * strength, ay + dy * strength, az + dz * strength
                well += mass[j] / math.sqrt(square) if square > 0 else 0.0
            a[0, i], a[1, i], a[2, i], depth[i] = ax, ay, az, well
        for i in range(n):
            log[t, 1] -= mass[i] * depth[i] / 2
            for d in range(3):
                v[d, i] += a[d, i] * kick
                log[t, 0] += mass[i] * v[d, i] ** 2 / 2
    return log
