"""Seeded random functions of tensors."""

import math
import random
from typing import NamedTuple

import numpy as np

import gpudsl as gd
from tests.fuzz.moves import INDEXING, MOVES, REARRANGING
from tests.fuzz.values import DTYPES, LARGEST, fitted, is_float, small, wrapped

LENGTHS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 64, 70, 130, 300, 1100]
LONG = [2049, 5000, 20_011, 70_001]
MOST_ELEMENTS = 80_000  # A sum of so many products is still exact in float32.


class Features(NamedTuple):
    """What programs may have. A seed gives the same program wherever these are equal."""

    float64: bool = True
    exact_division: bool = True
    moves: int = 10
    eig: bool = True


class Refused(Exception):
    """The move does not suit its operands."""


class Scope(random.Random):
    """The tensors that a move may use, and the random choices that moves are made of."""

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, features, lengths, risk):
        super().__init__(seed)
        self.features, self.lengths = features, lengths
        self.risk = risk  # The chance that an index is out of range.
        self.pool, self.shown, self.made = [], [], []
        self.depth, self.scalar, self.last = 0, None, None

    def inside(self, seed, arguments):
        """The scope of a body, which may capture any tensor of this one."""
        inner = type(self)(seed, self.features, self.lengths, self.risk)
        inner.pool, inner.depth, inner.scalar = (
            [*self.pool, *arguments],
            self.depth + 1,
            self.scalar,
        )
        return inner

    def grow(self, count):
        """Makes `count` moves, unless too many are refused."""
        wanted = len(self.made) + count
        for _ in range(20 * count):
            move = self.choice(INDEXING if self.chance(self.risk) else MOVES)
            x = (
                self.pool[-1]
                if self.chance(0.7 if self.pool[-1].size > 1 else 0.2)
                else self.pick()
            )
            pool, shown = len(self.pool), len(self.shown)
            try:
                made = self.checked(move(self, x))
                keeps_small = move in REARRANGING and made.dtype == x.dtype
                self.pool.append(
                    made if keeps_small else self.choice([small, wrapped, wrapped])(made)
                )
                self.last = made
                self.made.append(move.__name__)
            except (Refused, gd.InvalidShape, gd.InvalidArgument):
                del self.pool[pool:], self.shown[shown:]
            if len(self.made) == wanted:
                break

    def checked(self, x):
        """`x`, unless it has a part that is too large, or of a type that the device lacks."""
        stack, seen = [x._node], {each._node for each in self.pool}
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                stack += node.operands
                self.require(math.prod(node.shape) <= 8 * MOST_ELEMENTS)
                self.require(self.features.float64 or node.dtype != gd.float64 or not node.operands)
        self.require(x.size <= MOST_ELEMENTS and x.ndim <= 5)
        self.require(x.size or 0 in self.lengths or self.chance(0.05))
        return x

    def require(self, condition):
        if not condition:
            raise Refused

    def show(self, x, inexact=None):
        """Half of the time, makes `x` an output. It is fused in other ways when it is not one."""
        if self.chance(0.5):
            self.shown.append((self.checked(x), inexact))

    def keep(self, tensors):
        """Gives the first, and adds the others to the pool."""
        self.pool += tensors[1:]
        return tensors[0]

    def chance(self, probability):
        return self.random() < probability

    def pick(self):
        first, second = self.choices(self.pool, k=2)
        return first if first.size > 1 else second

    def dtype(self):
        return self.choice([x for x in DTYPES if self.features.float64 or x is not gd.float64])

    def length(self):
        return self.choice(self.lengths)

    def shape(self, most_axes=4):
        while True:
            rank = min(self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]), most_axes)
            if math.prod(shape := tuple(self.length() for _ in range(rank))) <= MOST_ELEMENTS:
                return shape

    def numbers(self, low, high, shape):
        self.require(np.prod(shape) <= MOST_ELEMENTS)
        return np.asarray(np.random.default_rng(self.getrandbits(32)).integers(low, high, shape))

    def axis(self, x):
        self.require(x.ndim)
        return self.randrange(x.ndim)

    def axes(self, x):
        return tuple(self.sample(range(x.ndim), min(self.choice([1, 1, 1, 2, 2, 5]), x.ndim)))

    def like(self, x, shape, source=None):
        """A tensor of the dtype of `x`, made from `source` or from any other."""
        source = self.pick() if source is None else source
        if is_float(x) and not is_float(source):
            source = source % (LARGEST + 1)
        return fitted(source.astype(x.dtype), shape)

    def slices(self, x):
        def entry(length):
            if length and self.chance(0.15):
                return self.randrange(-length, length)
            ends = [None, None, None, None, 1, 2, -1, -2, length // 2]
            return slice(*self.choices(ends, k=2), self.choice([1, 1, 1, -1, 2, 3, -2, 5]))

        return tuple(entry(n) if self.chance(0.6) else slice(None) for n in x.shape)

    def whole(self, x):
        return x.astype(gd.int32)

    def positions(self, length, shape):
        """Indices of any integer dtype for an axis, from the host or from another tensor."""
        self.require(length)
        kinds = [x for x in DTYPES if np.dtype(x).kind in "iu" and np.iinfo(x).max > 2 * length]
        dtype = self.choice(kinds)
        low = -length * (np.dtype(dtype).kind == "i" and self.chance(0.5))
        mixed = self.numbers(0, 2 * length, shape)
        if self.chance(0.3):
            return (mixed % (length - low) + low).astype(dtype)
        found = self.whole(fitted(self.pick(), shape))
        found = (found + mixed.astype(np.int32) if self.chance(0.6) else found) % (length - low)
        if self.chance(self.risk):
            found = found * self.choice([1, 2]) + self.choice([1, -1])
        return (found + low).astype(dtype)

    def key(self, x):
        """An index with at least one integer array, among slices, integers and new axes."""
        shape, entries = self.shape(2), list(self.slices(x))
        for axis in {self.axis(x), *(self.axes(x) if self.chance(0.4) else ())}:
            own = tuple(self.choice([n, n, n, 1]) for n in shape[self.chance(0.2) :])
            entries[axis] = self.positions(x.shape[axis], own)
        if self.chance(0.15):
            entries.insert(self.randint(0, len(entries)), None)
        return tuple(entries)


class Program:
    """`program(*program.arguments)` gives a list of tensors.

    Attributes:
        inexact: After a trace, for each output, the name of its function if it is judged in ulp.
        moves: After a trace, the name of each move.
    """

    def __init__(self, seed, features, most_moves=math.inf, only=None):
        self.seed, self.features, self.most_moves, self.only = seed, features, most_moves, only
        rng = random.Random(seed)
        self._lengths = rng.sample(LENGTHS, 3) + [0] * (rng.random() < 0.04)
        self._lengths += [rng.choice(LONG)] * (rng.random() < 0.06)
        self._risk = 0.4 * (rng.random() < 0.15)
        s = self._scope(rng.getrandbits(32))
        usual = s.dtype()
        self.arguments = [float(s.randint(-3, 3))] + [
            s.numbers(-LARGEST, LARGEST + 1, s.shape()).astype(
                usual if s.chance(0.8) else s.dtype()
            )
            for _ in range(s.randint(1, 4))
        ]

    def _scope(self, seed):
        return Scope(seed, self.features, self._lengths, self._risk)

    def __call__(self, scalar, *inputs):
        s = self._scope(self.seed + 2**40)
        s.pool, s.scalar, s.last = list(inputs), scalar, inputs[0]
        count, others = s.randint(1, self.features.moves), s.choice([0, 1, 1, 2])
        for _ in range(min(count, self.most_moves)):
            s.grow(1)
        made = s.pool[len(inputs) :] or s.pool
        kept = [s.last, *(s.choices(made if s.chance(0.9) else s.pool, k=others))]
        kept = kept if self.only is None else [s.last, *made[-3:]]
        outputs = [(x, None) for x in kept] + s.shown
        outputs = outputs if self.only is None else outputs[self.only : self.only + 1]
        self.inexact, self.moves = [name for _, name in outputs], s.made
        return [x for x, _ in outputs]
