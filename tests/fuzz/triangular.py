"""Random loops of masked products, as a factorisation has, on data with -0, infinity and NaN.

Every sum is of small whole numbers, so results must agree bit for bit.
"""

import random

import numpy as np

import gpudsl as gd

_DTYPES = {gd.float32: 8, gd.float64: 3, gd.float16: 2, gd.bfloat16: 2}
_DTYPES |= {gd.int32: 2, gd.int8: 1, gd.uint64: 1}
_ROWS = 12  # Of the tables of vectors, and the most passes.


class TriangularProgram:
    """Two matrices and two vectors are carried. Each number gives another set of `arguments`."""

    def __init__(self, seed):
        self.seed, self.inexact = seed, [False] * 6
        rng = random.Random(seed)
        self.dtype = np.dtype(rng.choices(list(_DTYPES), list(_DTYPES.values()))[0])
        self.is_float = self.dtype.kind not in "iu"
        sizes = [(64, 64), (67, 67), (97, 97), (130, 130), (70, 100), (300, 17), (1, 4100)]
        self.n, self.m = rng.choice(sizes)[:: rng.choice([1, -1])]
        self.batch = rng.choice([()] * 6 + [(1,), (3,)])

    def arguments(self, number):
        rng, n, m = np.random.default_rng([self.seed, number]), self.n, self.m
        shapes = [(*self.batch, n, m)] * 2 + [(_ROWS, n), (_ROWS, m), (_ROWS,)]
        arrays = [rng.integers(-2, 3, shape).astype(self.dtype) for shape in shapes]
        arrays[-1][arrays[-1] == 0] = 1
        for _ in range(rng.integers(3) if self.is_float else 0):
            target = arrays[rng.integers(len(arrays))]
            wild = rng.choice([-0.0, -0.0, 0.0, np.inf, -np.inf, np.nan])
            count = 1 + target.size // 20 if wild == 0 else 1
            target.flat[rng.integers(target.size, size=count)] = wild
        return [*arrays, np.int64(rng.choice([0, 1, 9, _ROWS, _ROWS, _ROWS, _ROWS]))]

    def __call__(self, a, b, columns, rows, scalars, count):
        outer, dtype, lengths = random.Random(self.seed), self.dtype, (self.n, self.m)

        def step(k, state):
            rng, (*matrices, u, v) = random.Random(self.seed + 1), state
            vectors = [u, v]

            def place(axis):
                return k * (lengths[axis] - 1) // (_ROWS - 1)

            def comparison(axis):
                at, edge = gd.arange(lengths[axis]), place(axis) + rng.choice([0, 0, 1, -9, 40])
                compare = rng.choice([gd.less, gd.less_equal, gd.greater, gd.greater_equal])
                forms = [(at, edge), (edge, at), (edge - at, 2), (at[::-1], edge)]
                return compare(*rng.choices(forms, [6, 2, 1, 1])[0])

            def mask(axis):
                p, q = comparison(axis), comparison(axis)
                forms = [p, ~p, p & q, p | q, ~(p | q), p | (k == 3), p & (scalars[k] > -2)]
                return rng.choices(forms, [8, 2, 1, 1, 1, 1, 1])[0]

            def line(x, axis):
                return x.reshape(-1, *lengths)[0, *(slice(None), place(1 - axis))[:: 1 - 2 * axis]]

            def plain(axis):
                forms = [(columns, rows)[axis][k], vectors[axis], line(rng.choice(matrices), axis)]
                return tame(rng.choices(forms, [3, 1, 1])[0])

            def sparse(axis):
                x, holds = plain(axis), mask(axis)
                forms = [gd.where(holds, x, 0), gd.where(holds, 0, x), x * holds]
                forms += [forms[2].at[place(axis)].set(1), forms[0][::-1], forms[0] * scalars[k], x]
                return rng.choices(forms, [9, 2, 2, 1, 1, 1, 2])[0]

            def tame(x):
                return (
                    gd.where(abs(x) == np.inf, x, gd.trunc(gd.clip(x, -2, 2)))
                    if self.is_float
                    else x
                )

            def rank_one(x):
                change = sparse(0)[:, None] * sparse(1)
                forms = [change, 2 * change, change * scalars[k], change * b]
                forms += [change / scalars[k], change / 2] if self.is_float else []
                change = rng.choices(forms, [7, 1, 1, 1, 2, 1][: len(forms)])[0]
                return rng.choices([x - change, x + change, change - x], [5, 4, 1])[0]

            def edit(x):
                row, column, some = plain(1), plain(0), gd.arange(rng.choice([0, 1, 2]))
                forms = [x.at[..., place(0), :], x.at[..., place(1)]]
                forms += [x.at[..., some * k % self.n, :], x.at[..., -1:, :]]
                where, new = rng.choice(list(zip(forms, [row, column, row, row], strict=True)))
                return rng.choice([where.set, where.set, where.add, where.max])(new)

            def choose(x):
                return gd.where(mask(1), x, rng.choice([*matrices, plain(1), 0]))

            def product(x, axis):
                y = sparse(1 - axis)
                terms = x * (y[:, None] if axis else y)
                forms = [y @ x if axis else x @ y, terms.sum(axis=-1 - axis).astype(dtype)]
                filled = gd.where(mask(1 - axis)[:, None] if axis else mask(1), x, filler())
                forms += [rng.choice([gd.min, gd.max])(filled, axis=-1 - axis)]
                z = rng.choices(forms, [5, 3, 2])[0].reshape(-1, lengths[axis])[-1]
                part = gd.where(mask(axis), *rng.sample([z, plain(axis)], 2))
                forms = [z, part, gd.where(mask(axis), z - z[place(axis)], 0)]
                forms += [part + gd.where(mask(axis), z, 0), plain(axis) + z[place(axis) - 5]]
                return rng.choices(forms, [4, 3, 2, 1, 0.5])[0]

            def mirrored(axis):
                x = vectors[axis]
                y = gd.where(mask(axis), x[place(axis) - 1 - gd.arange(len(x))], 0)
                return tame(x + tame(y @ plain(axis)) * y)

            def filler():
                return rng.choice([0, 1, scalars[k]])

            for _ in range(rng.randint(1, 3)):
                target, axis = rng.choice([0, 0, 1]), rng.randrange(2)
                move = rng.choices([rank_one, edit, choose, None], [5, 3, 1, 6])[0]
                x = matrices[target]
                if move is None and rng.random() < (0.5 if 1 in lengths else 0.05):
                    axis = int(self.m > self.n)
                    vectors[axis] = mirrored(axis)
                elif move is None:
                    vectors[axis] = product(rng.choice([x, x, x, b]), axis)
                elif rng.random() < 0.1:
                    matrices[target] = gd.cond(k % 3 > 0, move, lambda x: x, x)
                else:
                    matrices[target] = move(x)
            forms = [matrices, matrices[::-1], matrices[:1] * 2]
            return (*rng.choices(forms, [8, 2, 1])[0], *vectors), vectors[axis]

        def logged(k, state):
            rest, new = step(k, state[0])
            return rest, state[1].at[k, : len(new)].set(new)

        def counted(state):
            return gd.fori_loop(0, stop, logged, state)

        def backwards(state):
            rest, stack = gd.scan_loop(
                lambda x, k: step(k, x), state[0], gd.arange(_ROWS), reverse=True
            )
            return rest, state[1].at[:, : stack.shape[1]].set(stack)

        def conditional(state):
            def following(x):
                return x[0] + 1, logged(*x)

            return gd.while_loop(lambda x: x[0] < stop, following, (count * 0, state))[1]

        def nested(state):
            def inner(i, state):
                return gd.fori_loop(i * 6, gd.minimum(i * 6 + 6, stop), logged, state)

            return gd.fori_loop(0, 2, inner, state)

        def optional(state):
            return gd.cond(count > 1, counted, lambda x: x, state)

        stop = outer.choices([_ROWS, count, count + (count == 9) * 4], [3, 3, 1])[0]
        start = outer.choice([a, a, a, gd.zeros_like(a)]), outer.choice([a, b]), columns[0], rows[0]
        loop = outer.choice([counted] * 3 + [backwards, conditional, nested, optional])
        state, log = loop((start, gd.zeros((_ROWS, max(lengths)), dtype)))
        return [log, *(x for x in state if outer.random() < 0.8)]
