"""Thirteen kernels in the manner of PolyBench and NPBench. Nine of them have a loop."""

from typing import Any

import numpy as np

from benchmarks.loops.cases import MID, Array, Cases, dominant, neighbours, noise

KERNELS = Cases()


@KERNELS.case(lambda n=700: (*noise((n, n)), 200))
def jacobi_2d(xp: Any, plate: Array, sweeps: int) -> Array:
    def sweep(_, u):
        c, w, e, s, n = neighbours(u)
        return u.at[MID].set((c + w + e + n + s) * 0.2)

    return xp.fori_loop(0, sweeps, sweep, plate)


@KERNELS.case(lambda n=500: noise((n, n + 100), (n, n + 100), (n, n + 100), 150))
def fdtd_2d(xp: Any, ex: Array, ey: Array, hz: Array, drive: Array) -> tuple[Array, ...]:
    def leapfrog(t, fields):
        ex, ey, hz = fields
        ey = ey.at[0].set(drive[t])
        ey = ey.at[1:].add(-0.5 * xp.diff(hz, axis=0))
        ex = ex.at[:, 1:].add(-0.5 * xp.diff(hz, axis=1))
        curl = xp.diff(ex[:-1], axis=1) + xp.diff(ey[:, :-1], axis=0)
        return ex, ey, hz.at[:-1, :-1].add(-0.7 * curl)

    return xp.fori_loop(0, drive.shape[0], leapfrog, (ex, ey, hz))


@KERNELS.case(lambda n=256: noise((n + 4, n + 4, 100), (n, n, 100)))
def hdiff(xp: Any, field: Array, weight: Array) -> Array:
    """Fourth-order horizontal diffusion. A flux that would steepen the field is dropped."""
    c, w, e, s, n = neighbours(field)
    curvature = 4 * c - (n + s + e + w)

    def outflow(bent, plain, axis):
        flux = xp.diff(bent, axis=axis)
        return xp.diff(xp.where(flux * xp.diff(plain, axis=axis) > 0, 0.0, flux), axis=axis)

    total = outflow(curvature[:, 1:-1], c[:, 1:-1], 0) + outflow(curvature[1:-1], c[1:-1], 1)
    return c[MID] - weight * total


@KERNELS.case(lambda n=200: (*noise((n, n)), 50))
def adi(xp: Any, plate: Array, steps: int) -> Array:
    """Alternating directions: tridiagonal systems down the columns, and then along the rows."""
    n = plate.shape[0]
    r = n * n / steps

    def half_step(u, implicit, explicit):
        rhs = explicit * (u[:, :-2] + u[:, 2:]) + (1 - 2 * explicit) * u[:, 1:-1]

        def eliminate(j, state):
            gain, offset = state
            pivot = 1 + r - implicit * gain[j - 1]
            new = (rhs[j] + implicit * offset[j - 1]) / pivot
            return gain.at[j].set(implicit / pivot), offset.at[j].set(new)

        gain, offset = xp.fori_loop(1, n - 1, eliminate, (xp.zeros_like(rhs), xp.ones_like(rhs)))

        def substitute(back, x):
            j = n - 1 - back
            return x.at[j].set(gain[j] * x[j + 1] + offset[j])

        return xp.fori_loop(1, n - 1, substitute, xp.ones_like(rhs))

    def step(_, u):
        v = xp.zeros_like(u).at[:, 1:-1].set(half_step(u, r, r / 2))
        return u.at[1:-1].set(half_step(v.T, r / 2, r).T)

    return xp.fori_loop(0, steps, step, plate)


@KERNELS.case(lambda n=200: (*noise((n, n)), 30))
def seidel_2d(xp: Any, plate: Array, sweeps: int) -> Array:
    """Each cell becomes the mean of its nine, of which those before it are already new."""
    n = plate.shape[0]

    def visit_row(i, u):
        band = u[i - 1] + u[i + 1]
        known = band[:-2] + band[1:-1] + band[2:] + u[i, 1:-1] + u[i, 2:]

        def visit_cell(j, row):
            return row.at[j].set((known[j - 1] + row[j - 1]) / 9)

        return u.at[i].set(xp.fori_loop(1, n - 1, visit_cell, u[i]))

    return xp.fori_loop(0, sweeps, lambda _, u: xp.fori_loop(1, n - 1, visit_row, u), plate)


@KERNELS.case(lambda n=1_000_000: (np.random.default_rng(1).integers(0, 256, n, np.uint8),))
def crc16(xp: Any, message: Array) -> Array:
    """The X.25 check sum, with its bytes swapped."""

    def absorb(i, register):
        register = register ^ message[i].astype(xp.int32)
        for _ in range(8):
            register = (register >> 1) ^ (-(register & 1) & 0x8408)
        return register

    done = xp.fori_loop(0, message.shape[0], absorb, xp.asarray(0xFFFF, dtype=xp.int32)) ^ 0xFFFF
    return (done & 0xFF) << 8 | done >> 8


@KERNELS.case(lambda n=5000: noise((n, n + 500), n + 500))
def atax(xp: Any, a: Array, x: Array) -> Array:
    return (a @ x) @ a


@KERNELS.case(lambda n=1000: (*noise((n, n - n // 5), (n, n)), 1.5, 1.2))
def syrk(xp: Any, a: Array, c: Array, alpha: float, beta: float) -> Array:
    return xp.tril(alpha * (a @ a.T) + beta * c) + xp.triu(c, k=1)


@KERNELS.case(lambda n=5000: (np.tril(dominant(n)), *noise(n)))
def trisolv(xp: Any, lower: Array, b: Array) -> Array:
    def solve_row(i, x):  # What is not yet solved is still zero.
        return x.at[i].set((b[i] - lower[i] @ x) / lower[i, i])

    return xp.fori_loop(0, b.shape[0], solve_row, xp.zeros_like(b))


@KERNELS.case(lambda n=600: (dominant(n),))
def lu(xp: Any, a: Array) -> Array:
    """Both factors in one matrix, with no pivoting."""
    at = xp.arange(a.shape[0])

    def eliminate(k, m):
        multipliers = xp.where(at > k, m[:, k] / m[k, k], 0.0)
        m = m - xp.outer(multipliers, xp.where(at > k, m[k], 0.0))
        return m.at[:, k].set(xp.where(at > k, multipliers, m[:, k]))

    return xp.fori_loop(0, a.shape[0], eliminate, a)


@KERNELS.case(lambda n=6000: (0.5 / (2.0 + np.arange(n)),))
def durbin(xp: Any, lags: Array) -> Array:
    """The Yule-Walker equations, by Levinson's recursion."""
    at = xp.arange(lags.shape[0])

    def extend(k, state):
        y, error = state
        mirrored = xp.where(at < k, y[k - 1 - at], 0.0)
        reflection = -(lags[k] + lags @ mirrored) / error
        return (y + reflection * mirrored).at[k].set(reflection), error * (1 - reflection**2)

    return xp.fori_loop(0, lags.shape[0], extend, (xp.zeros_like(lags), xp.ones(())))[0]


def compressed_rows(n: int = 200_000) -> tuple[Array, ...]:
    rng = np.random.default_rng(1)
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 40, n))]).astype(np.int32)
    return starts, rng.integers(0, n, starts[-1], np.int32), *noise(int(starts[-1]), n)


@KERNELS.case(compressed_rows)
def spmv(xp: Any, starts: Array, columns: Array, entries: Array, x: Array) -> Array:
    marks = xp.zeros(entries.shape[0] + 1, dtype=xp.int32).at[starts[1:]].add(1)
    row_of = xp.cumsum(marks)[:-1]
    return xp.zeros(starts.shape[0] - 1).at[row_of].add(entries * x[columns])


@KERNELS.case(lambda n=500: (*noise(n, (n, 3), (n, 3)), 0.001, 0.1, 40))
def nbody(
    xp: Any, mass: Array, position: Array, velocity: Array, dt: float, softening: float, steps: int
) -> Array:
    """Kick, drift, kick. Gives the kinetic and the potential energy at each step."""

    def pull(x):
        gap = x[None, :, :] - x[:, None, :]
        strength = mass * ((gap**2).sum(axis=2) + softening**2) ** -1.5
        return (gap * strength[:, :, None]).sum(axis=1)

    def energies(x, v):
        apart = xp.sqrt(((x[None, :, :] - x[:, None, :]) ** 2).sum(axis=2))
        binding = xp.where(apart > 0, xp.outer(mass, mass) / apart, 0.0)
        return xp.stack([(mass[:, None] * v**2).sum() / 2, -binding.sum() / 2])

    def step(t, state):
        x, v, a, log = state
        v = v + a * (dt / 2)
        x = x + v * dt
        a = pull(x)
        v = v + a * (dt / 2)
        return x, v, a, log.at[t + 1].set(energies(x, v))

    velocity = velocity - mass @ velocity / mass.sum()
    log = xp.zeros((steps + 1, 2)).at[0].set(energies(position, velocity))
    return xp.fori_loop(0, steps, step, (position, velocity, pull(position), log))[3]
