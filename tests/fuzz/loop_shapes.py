"""Random loops of the shapes that the compiler has rules for: stencils, sweeps and masked work.

As in `stateful`, all values are small whole numbers, so results must agree bit for bit.
"""

import random

import numpy as np

import gpudsl as gd
from tests.fuzz.stateful import StatefulProgram


class StencilProgram(StatefulProgram):
    """Many passes of local updates, which a CPU may run as a wavefront."""

    def shape(self, rng):
        return rng.choice([90, 173, 256]), rng.choice([6, 9, 16, 21])

    def __call__(self, a, b, *_):
        def sweep(i, fields):
            rng, fields = random.Random(self.seed), list(fields)
            for _ in range(rng.randint(1, 3)):
                target, far = rng.randrange(2), rng.choice([1, 1, 2])
                edge = [(slice(far, -far), slice(2 * far, None), slice(-2 * far))] * a.ndim
                near = [rng.choice(fields)[tuple(map(rng.choice, edge))] for _ in range(3)]
                new = gd.clip(near[0] + near[1] - near[2] + (i % 3).astype(a.dtype), -40, 40)
                x, inner = fields[target], (slice(far, -far),) * a.ndim
                forms = [x.at[inner].set(new), x.at[inner].max(new), gd.pad(new, far)]
                forms += [x.at[-1].set(x[-2]), x.at[0].set(1), x.at[..., 0].set(x[..., -1])]
                fields[target] = rng.choices([*forms, x[::-1]], [4, 3, 2, 1, 1, 1, 0.2])[0]
            return fields[:: rng.choice([1, -1])]

        if self.seed % 3 == 0:
            a, b = a.reshape(-1), b.reshape(-1)
        return gd.fori_loop(0, 2 + self.seed % 23, sweep, [a, b])


class SweepProgram(StatefulProgram):
    """Recurrences along one axis, whose passes read what earlier ones wrote, or not quite."""

    def shape(self, rng):
        return rng.choice([9, 12, 20, 37]), rng.choice([18, 54, 90, 162])

    def __call__(self, a, b, *_):
        outer = random.Random(self.seed)
        shape = outer.choice([(-1,), a.shape, (len(a), 6, -1), (len(a), -1, 9)])
        a, b = a.reshape(shape), b.reshape(shape)
        axis = outer.choice([n for n, length in enumerate(a.shape) if length > 8])
        n, is_cut, is_nested = a.shape[axis], outer.random() < 0.5, outer.random() < 0.2

        def sweep(j, fields, row=None):
            rng, fields = random.Random(self.seed + 1), list(fields)
            sign = rng.choice([1, 1, -1])
            j = j if sign > 0 else n - 1 - j

            def at(distance):
                key = [slice(None)] * a.ndim
                for other in range(a.ndim) if is_cut else ():
                    key[other] = rng.choice([slice(1, None)] * 30 + [slice(-1)])
                if row is not None:
                    key[axis - 1] = row + rng.choice([0, 0, -1])
                key[axis] = j + sign * distance
                return tuple(key)

            for _ in range(rng.randint(1, 3)):
                distances = rng.choices([0, -1, 1, -2, 2, -3], [2, 9, 2, 5, 1, 1], k=3)
                near = [rng.choice([*fields, b])[at(distance)] for distance in distances]
                new = gd.clip(near[0] + near[1] - near[2], -9, 9)
                target = rng.randrange(2)
                place = fields[target].at[at(rng.choice([0, 0, 0, 1]))]
                updated = rng.choice([place.set, place.set, place.max, place.add])(new)
                if rng.random() < 0.1:
                    updated = gd.cond(
                        j % 3 == 0, lambda x, _: x, lambda _, y: y, updated, fields[target]
                    )
                fields[target] = updated
            return fields

        def sweeps(row, fields):
            return gd.fori_loop(3, n - 3, lambda j, fields: sweep(j, fields, row), fields)

        start = [outer.choice([x, gd.zeros_like(x), gd.full_like(x, 2)]) for x in (a, b)]
        if is_nested and a.ndim > 1:
            return gd.fori_loop(1, a.shape[axis - 1], sweeps, start)
        return sweeps(None, start)


class UpdateProgram(StatefulProgram):
    """Updates that are computed from their own tensor, in loops that stack rows and swap buffers.

    What they read is the same element, another one or any, often by a difference of just one.
    """

    def shape(self, rng):
        return rng.choice([12, 19, 40, 67]), rng.choice([18, 33, 70, 300])

    def __call__(self, a, b, _, __, total, count):
        outer = random.Random(self.seed)
        passes, is_reversed = outer.choice([1, 2, 3, 5]), outer.random() < 0.3

        def tame(x):
            return gd.clip(x, -9, 9).astype(a.dtype)

        def reduced(rng, x, axis=None):
            wide = x.astype(gd.float32) if x.dtype.kind == "f" else x
            return tame(rng.choice([gd.sum, gd.max, gd.argmax])(wide, axis=axis) % 7)

        def line(rng, i, x, y):
            axis, cut = rng.randrange(2), rng.choice([0, 0, 1])

            def key():
                along = rng.choice([slice(cut, None)] * 3 + [slice(x.shape[1 - axis] - cut)])
                return (i + rng.choice([1, 1, 1, 0, 2]), along)[:: -1 if axis else 1]

            old, other = x[key()], rng.choice([x, y])
            at, whole = gd.arange(len(old)), reduced(rng, other, axis)[cut:]
            forms = [old, old[::-1], old[(at + i) % len(old)], whole, reduced(rng, other[key()])]
            new = tame(rng.choice([*forms, other[i + 1, i + 1]]) - other[key()])
            new, place = rng.choice([new, gd.where(at > i, new, old)]), x.at[key()]
            return rng.choice([place.set, place.set, place.max])(new), new

        def element(rng, i, x, y):
            new = tame(reduced(rng, rng.choice([x, x[i], x[:, i], y[i] * x[i]])) - x[i, count])
            return x.at[rng.choice([(i, count), (i, i), (1, 2), (count, i + 1)])].set(new), new

        def colour(rng, _, x, y):
            steps = rng.choice([(2, 2), (2, 1), (1, 2), (3, 2)])

            def key():
                starts = rng.choices([0, 1, 1, 2], k=2)
                return tuple(map(slice, starts, np.add(starts, x.shape) - 2, steps))

            new = tame(x[key()] + rng.choice([x, x, y])[key()] - 1)
            return x.at[key()].set(new), new

        def ghost(rng, _, x, y):
            (to, one), axis = rng.choices([0, 1, -2, -1], k=2), rng.randrange(2)
            target, source = ((n, slice(None))[:: -1 if axis else 1] for n in (to, one))
            new = rng.choice([x[source], x[source][::-1], tame(x[source] + y[target])])
            return x.at[target].set(new), new

        def everywhere(rng, _, x, y):
            wide = gd.pad(x, 1)
            stencil = wide[2:, 1:-1] - wide[:-2, 1:-1] + wide[1:-1, 2:] - wide[1:-1, :-2]
            z = rng.choice([x, y, stencil])
            new = reduced(rng, z, rng.choice([None, 0]))
            return tame(
                rng.choice([x, stencil]) + rng.choice([new, reduced(rng, z, 1)[:, None]])
            ), z

        def step(state, i):
            rng, (*fields, total) = random.Random(self.seed + 1), state
            for _ in range(rng.randint(1, 3)):
                target = rng.randrange(2)
                move = rng.choice([line, line, element, colour, ghost, everywhere])
                fields[target], new = move(rng, i, fields[target], fields[1 - target])
                total = tame(total + reduced(rng, new)) if rng.random() < 0.3 else total
            return (*fields[:: rng.choice([1, 1, -1])], total), new

        def counted(state, _):
            rest, new = step(state[1], state[0])
            return (state[0] + 1, rest), new

        start = a, outer.choice([a, b, b]), total
        if outer.random() < 0.2:
            (_, state), stack = gd.scan_loop(counted, (count, start), length=passes)
        else:
            state, stack = gd.scan_loop(step, start, gd.arange(passes), reverse=is_reversed)
        if outer.random() < 0.4:  # Its indices are known to be in range.
            state = gd.fori_loop(0, passes, lambda i, x: step(x, i)[0], start)
        if outer.random() < 0.3:
            state = gd.fori_loop(0, outer.choice([2, count]), lambda i, x: step(x, i)[0], state)
        return [*state, stack[::-1] if outer.random() < 0.5 else stack]  # Then it is a temporary.


class MaskProgram(StatefulProgram):
    """Reductions and updates of a whole carry, under masks that move with the counter."""

    def shape(self, rng):
        return rng.choice([3, 20, 70]), rng.choice([5, 33, 100, 300, 4200])

    def __call__(self, a, b, _, row, __, count):
        other = gd.sign(b).astype(gd.float32 if b.dtype.kind == "f" else gd.int32)

        def step(i, state):
            rng, (x, total) = random.Random(self.seed), state
            dtype = rng.choice([gd.int64, gd.int64, gd.int32])
            rows, columns = gd.arange(self.n, dtype=dtype)[:, None], gd.arange(self.m, dtype=dtype)

            def comparison(at, length):
                edge = (i - 1) * length // 4 + count
                far = rng.choice([-1, 1]) * (np.iinfo(np.int64).max - 3)
                edge = edge + far if rng.random() < 0.1 else edge
                left, right = rng.choice([(at, edge)] * 3 + [(edge - at, 2), (at + edge, length)])
                right = rows + right if at is columns and rng.random() < 0.2 else right
                return rng.choice([gd.less, gd.less_equal, gd.greater, gd.greater_equal])(
                    left, right
                )

            def mask():
                p, q, r = (
                    comparison(columns, self.m),
                    comparison(columns, self.m),
                    comparison(rows, self.n),
                )
                return rng.choice([p, p, ~p, p & q, p | q, p & r, ~(p | r), r])

            def either(changed, same):
                return gd.where(mask(), *rng.sample([changed, same], 2))

            spread = x[:, i % self.m, None] - x[i % self.n]
            x = either(gd.clip(x + spread, -9, 9), x)
            wide = x.astype(gd.float32 if x.dtype.kind == "f" else gd.int32)
            least = -np.inf if x.dtype.kind == "f" else np.iinfo(np.int32).min
            reduce, identity = rng.choice([(gd.sum, 0), (gd.sum, 0), (gd.max, least), (gd.max, 0)])
            terms = either(wide * 2 - row.astype(wide.dtype), identity)
            terms = terms * other if reduce is gd.sum and rng.random() < 0.5 else terms
            found = gd.clip(reduce(terms, axis=rng.choice([None, 1, 1, 0])), -999, 999)
            return x, total + found.astype(gd.int64).sum()

        return gd.fori_loop(0, 7, step, (a, count))


class IndexProgram(StatefulProgram):
    """Gathers and masks at indices that are linear but for a few breaks."""

    def shape(self, rng):
        return rng.choice([1, 3]), rng.choice([7, 40, 130, 1100, 2500])

    def __call__(self, a, b, _, __, ___, count):
        def step(i, x):
            rng, m = random.Random(self.seed), self.m

            def scalar():
                far = np.iinfo(np.int64).max - m // 2
                forms = [i * m // 5, count - i, (i - 2) * 32, m - i, rng.randrange(m)]
                return rng.choices([*forms, far - i], [5, 5, 5, 5, 5, 1])[0]

            def line(depth):
                at = line(depth - 1) if depth else gd.arange(m)
                forms = [gd.add, gd.subtract, gd.minimum, gd.maximum, lambda p, q: q - p]
                forms += [lambda p, q: p % (q + 1), lambda p, q: gd.where(p < q, p + m, p)]
                return rng.choice(forms)(at, scalar())

            def read():
                at = line(rng.randrange(3))
                return rng.choice([x, b])[:, rng.choice([at % m, gd.clip(at, -m, m - 1)])]

            compare = rng.choice([gd.less, gd.less_equal, gd.greater, gd.greater_equal])
            mixed = gd.where(compare(line(rng.randrange(2)), scalar()), read(), x - read())
            terms = gd.where(compare(line(rng.randrange(2)), scalar()), read(), 0)
            total = terms.astype(gd.float32).sum(axis=1, keepdims=True) % 7
            return gd.clip(mixed + total.astype(x.dtype), -9, 9)

        return gd.fori_loop(0, 6, step, a)


class TriangleProgram(StatefulProgram):
    """Nests whose bounds follow the counters around them, of scalar steps and short vectors."""

    def shape(self, rng):
        return (rng.choice([6, 11, 19]),) * 2

    def __call__(self, a, b, _, __, ___, count):
        n, seed = self.n, self.seed
        at = gd.arange(n)

        def step(rng, counters, state):
            def index():
                x = rng.choice(counters[-2:] + counters[-1:])
                forms = [x, x - 1, x + 1, n - 1 - x, -1 - x, counters[0] - x, x + count]
                return rng.choices(forms, [20, 6, 4, 3, 1, 1, 0.3])[0]

            def read():
                x = rng.choice([*state, b])
                if rng.random() < 0.75:
                    return x[index(), index()]
                terms = rng.choice([x[index()], x[:, index()], x.ravel()[index() + at]])
                return gd.where(at < index(), terms, 0).sum().astype(a.dtype)

            new, target = gd.clip(read() + read() - read(), -9, 9), rng.randrange(2)
            x, state = state[target], list(state)
            forms = [
                lambda: x.at[index(), index()].set(new),
                lambda: x.at[index(), index()].max(new),
                lambda: x.ravel().at[index() + at].min(new - b[index()]).reshape(n, n),
                lambda: gd.clip(x[::-1] + new, -9, 9),
            ]
            state[target] = rng.choices(forms, [8, 3, 2, 1])[0]()
            return state[:: rng.choices([1, -1], [9, 1])[0]]

        def body(name, counters, state):
            rng = random.Random(f"{seed} {name}")
            for number in range(rng.randint(1, 2)):
                if len(counters) > 1 + (seed % 4 == 0) or (number and rng.random() < 0.5):
                    state = step(rng, counters, state)
                    continue
                i = rng.choice(counters)
                low, high = rng.choice([(1, i), (i, n - 1), (i + 1, n - 1), (2, n - i), (count, i)])
                by = rng.choice([1, 1, 1, -1, -1, 2])
                bounds = (low, high) if by > 0 else (high - 1, low - 1)

                def inner(j, state, name=(name, number)):
                    return body(name, [*counters, j], state)

                state = gd.fori_loop(*bounds, inner, state, step=by)
            return state

        return gd.fori_loop(1, n - 1, lambda i, state: body("", [i], state), [a, b])
