"""Random programs with state: updates, views and nested loops whose carries alias each other.

Every value has one of a few shapes, so that any two can meet, be swapped or replace each other.
Integers wrap, and floats are kept to small whole numbers, so results must agree bit for bit.
"""

import random

import numpy as np

import gpudsl as gd

SMALL = (1, 2, 3, 4, 5, 7, 9, 16, 17, 33, 40, 70)
LARGE = (3, 130, 257, 600, 1100)  # These reach the threaded and the tiled paths.
DTYPES = (gd.int32, gd.int32, gd.int64, gd.int16, gd.float32, gd.float16)


class StatefulProgram:
    """A function of `arguments`, made of 10 to 40 moves."""

    def shape(self, rng):
        return rng.choice(SMALL, 2)

    def __init__(self, seed, features):
        self.seed, self.features = seed, features
        rng = np.random.default_rng(seed)
        self.n, self.m = map(int, self.shape(rng))
        self.dtype = DTYPES[rng.integers(len(DTYPES))]
        shapes = [(self.n, self.m), (self.n, self.m), (self.n,), (self.m,), ()]
        self.arguments = [rng.integers(-9, 10, shape).astype(self.dtype) for shape in shapes]
        self.arguments.append(np.asarray(rng.integers(0, 4)))
        self.inexact = [False] * 8

    def __call__(self, *arguments):
        *values, count = arguments
        scope = Scope(self, random.Random(self.seed), values, [count], 0)
        scope.run(scope.rng.randint(2, 6))
        scope.loop()
        scope.run(scope.rng.randint(0, 3))
        return [*scope.values[-4:], *scope.rng.choices(scope.values, k=2)]


class LargeStatefulProgram(StatefulProgram):
    def shape(self, rng):
        return rng.choice(LARGE, 2)


class Scope:
    """The values that a body can see. `counters` are scalars from 0 to 3."""

    def __init__(self, program, rng, values, counters, depth):
        self.program, self.rng, self.depth = program, rng, depth
        self.values, self.counters = list(values), list(counters)

    def run(self, count):
        moves = [self.combine, self.combine, self.view, self.read, self.join, self.reduce]
        moves += [self.update_slice, self.update_index, self.update_index, self.scatter]
        moves += [self.update_from_itself]
        moves += [self.loop, self.branch] * (self.depth < 3)
        for _ in range(count):
            if (result := self.rng.choice(moves)()) is not None:
                self.values.append(result)

    def pick(self, least_rank=0):
        """One of the values, and more often a recent one."""
        found = [x for x in self.values if x.ndim >= least_rank]
        return found[-1 - min(int(self.rng.expovariate(0.35)), len(found) - 1)]

    def like(self, shape):
        """A value that broadcasts to `shape`."""
        same = [x for x in self.values if x.shape == shape]
        if same and self.rng.random() < 0.7:
            return self.rng.choice(same[-3:])
        fits = [x for x in self.values if x.ndim >= len(shape) and x.ndim]
        fits = [x for x in fits if all(np.greater_equal(x.shape[x.ndim - len(shape) :], shape))]
        if not fits or self.rng.random() < 0.2:
            return self.rng.choice([x for x in self.values if not x.ndim])
        x = self.rng.choice(fits[-4:])
        while x.ndim > len(shape):
            x = x[self.index(len(x))]
        starts = [
            self.rng.choice([0, have - want]) for have, want in zip(x.shape, shape, strict=True)
        ]
        return x[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))]

    def tame(self, x):
        x = x.astype(self.program.dtype)
        return gd.clip(x, -40, 40) if x.dtype.kind == "f" else x

    def index(self, length):
        """A scalar index, which now and then is negative or out of range."""
        i, kind = self.rng.choice(self.counters[-2:]), self.rng.random()
        if kind < 0.15:
            return self.rng.randrange(length)
        if kind < 0.3:
            return self.like(()).astype(gd.int64) % length
        if kind < 0.32:
            return i * (length // 2 + 1)
        if length < 5:
            return i % length
        return self.rng.choice([i, i + 1, i - 1, length - 1 - i, -1 - i])

    def range(self, length):
        """An affine vector of indices."""
        i, count = self.rng.choice(self.counters[-2:]), self.rng.choice([length, -(-length // 2)])
        at = gd.arange(count)
        forms = [(at + i) % length, gd.minimum(at + i, length - 1), gd.maximum(at - i, 0)]
        forms += [i - 1 - at, at - i, -at] * (length > 4) + [i + at] * (count + 3 <= length)
        return self.rng.choice(forms + [i + 2 * at] * (self.rng.random() < 0.1))

    def slice(self, length):
        start = self.rng.choice([0, 1, length // 2]) % length
        stop = max(start + 1, length - self.rng.choice([0, 1, length // 2]))
        return slice(start, stop, self.rng.choice([1, 1, 1, 1, 2]))

    def combine(self):
        x = self.pick()
        y, kind = self.like(x.shape), self.rng.randrange(5)
        if kind == 0 and x.ndim:
            at, edge = gd.arange(x.shape[-1]), self.rng.choice(self.counters) * x.shape[-1] // 3
            masks = [
                at < edge,
                (at >= edge) & (at < edge + 9),
                gd.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) > at,
            ]
            sides = [self.tame(x[..., ::-1] - x), gd.where(at > 2, y, self.tame(x * 2 + 1)), x]
            return gd.where(self.rng.choice(masks), *self.rng.sample(sides, 2))
        if kind == 1:
            return self.tame(x + self.rng.choice(self.counters).astype(x.dtype))
        return self.tame([x + y, x - 2 * y, gd.maximum(x, y) - 1][kind % 3])

    def view(self):
        x = self.pick(1)
        return self.rng.choice([x[::-1], x[..., ::-1], x.T if x.ndim == 2 else x])

    def read(self):
        x = self.pick(1)
        axis = self.rng.randrange(x.ndim)
        key = self.rng.choice([self.index, self.index, self.range])(x.shape[axis])
        return x[(slice(None),) * axis + (key,)]

    def join(self):
        x, kind = self.pick(1), self.rng.randrange(4)
        axis = self.rng.randrange(x.ndim)
        if kind == 0:
            return gd.roll(x, self.rng.choice([1, -1, 2, x.shape[axis] // 2]), axis)
        if kind == 1:
            wide = gd.pad(x, 1, self.rng.choice(["constant", "edge", "wrap"]))
            return self.tame(wide[(slice(2, None),) * x.ndim] - wide[(slice(None, -2),) * x.ndim])
        if kind == 2 and x.ndim == 1 and len(x) < 5:
            return gd.stack([self.like(()) for _ in range(len(x))])
        cut, before = self.rng.randrange(x.shape[axis]), (slice(None),) * axis
        y = gd.broadcast_to(self.like(x.shape), x.shape)
        return gd.concat([y[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis=axis)

    def reduce(self):
        x = self.pick(1)
        f = self.rng.choice([gd.sum, gd.max, gd.argmin])
        wide = x.astype(gd.float32) if x.dtype.kind == "f" else x
        found = f(wide, axis=self.rng.choice([None, 0, -1]))
        return self.tame(gd.clip(found, -40, 40) if x.dtype.kind == "f" else found)

    def update(self, x, key):
        new = self.updated(x, key)
        if self.rng.random() < 0.2:
            return gd.where(self.like(()) > 0, *self.rng.sample([new, x], 2))
        return new

    def updated(self, x, key):
        old, kind = x[key], self.rng.randrange(5)
        new = self.like(old.shape)
        if kind == 0:
            return x.at[key].set(self.tame(old + new))
        if kind == 1 and x.dtype.kind != "f":
            return x.at[key].add(new)
        return x.at[key].max(new) if kind == 2 else x.at[key].set(new)

    def update_slice(self):
        x = self.pick(1)
        return self.update(x, tuple(map(self.slice, x.shape)))

    def update_index(self):
        x = self.pick(1)
        kinds = [self.index, self.index, self.slice, lambda _: slice(None)]
        key = [self.rng.choice(kinds)(length) for length in x.shape]
        axis = self.rng.randrange(x.ndim)
        key[axis] = self.rng.choice([self.index, self.index, self.index, self.range])(x.shape[axis])
        return self.update(x, tuple(key))

    def update_from_itself(self):
        """The source may be the target, overlap it, lie apart from it or interleave with it."""
        x, keys = self.pick(1), []
        for length in x.shape:
            step = self.rng.choice([1, 2, 2, 3])
            count = self.rng.choice([1, length // (2 * step), (length - 1) // step]) or 1
            reach = (count - 1) * step + 1
            starts = [self.rng.choice([0, 1, 2, -1]) % (length - reach + 1) for _ in range(3)]
            slices = [slice(start, start + reach, step) for start in starts]
            keys.append(self.rng.choice([slices, slices, [self.index(length) for _ in range(3)]]))
        target, one, other = zip(*keys, strict=True)
        return x.at[target].set(self.rng.choice([x[one], self.tame(x[one] - x[other])]))

    def scatter(self):
        x, source = self.pick(1), self.pick(1).reshape(-1)
        key = source[: self.rng.choice([2, 5, 70])].astype(gd.int64) % len(x)
        if self.rng.random() < 0.5:
            return self.update(x, key)
        return self.tame(x.at[key].add(gd.clip(self.like(x[key].shape), -9, 9)))

    def body(self, init):
        """A function that makes the same moves whenever it is traced."""
        seed, moves = self.rng.random(), self.rng.choice([0, 1, 2, 3, 4, 6])
        outside = list(self.values)

        def run(carry, *counters):
            values = [*outside, *carry]
            inner = Scope(
                self.program,
                random.Random(seed),
                values,
                [*self.counters, *counters],
                self.depth + 1,
            )
            inner.run(moves)
            results = []
            for x in init:
                same = [y for y in inner.values[len(outside) :] if y.shape == x.shape]
                unused = [y for y in same if not any(y is z for z in results)] or same
                results.append(unused[-1] if inner.rng.random() < 0.7 else inner.rng.choice(same))
            return results

        return run

    def loop(self):
        init, kind = [self.pick() for _ in range(self.rng.randint(1, 4))], self.rng.random()
        body = self.body(init)
        if kind < 0.85:
            lower = self.rng.choice([0, 0, 1])
            upper = (
                self.rng.choice([0, 1, 2, 3, 3, 4, 4])
                if kind < 0.7
                else self.rng.choice(self.counters)
            )
            self.values += gd.fori_loop(lower, upper, lambda i, carry: body(carry, i), init)
            return
        start = self.rng.choice(self.counters)
        final = gd.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, body(s[1], s[0])), (start, init)
        )
        self.values += final[1]

    def branch(self):
        given = [self.pick() for _ in range(self.rng.randint(1, 3))]
        holds = self.rng.choice([self.like(()) > 0, self.rng.choice(self.counters) % 2 == 0])
        self.values += gd.cond(holds, self.body(given), self.body(given), given)
