"""Random trees of versions of resident tensors, against NumPy arrays that are never changed."""

import contextlib
import functools
import gc
import linecache
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gpudsl as gd
from gpudsl.testing.doubles import Proxy
from tests.fuzz.harness import seeds, short_and_long

SHAPE = (16, 64, 64)
WEIGHTS = (np.arange(np.prod(SHAPE), dtype=np.int32) % 251).reshape(SHAPE)
# How many seeds run by default, and the moves of each of their threads.
PLANS = {"llvm": (8, 60), "cpu": (2, 20), "jax": (1, 20)}
ON_SIMULATORS = (1, 20)


class Array:
    """The model: `at[...]` on a copy of a NumPy array."""

    def __init__(self, array, key=None):
        self.array, self.key = array, key

    def __getitem__(self, key):
        return Array(self.array.copy(), key)

    def set(self, values):
        self.array[self.key] = values
        return self.array

    def add(self, values):
        np.add.at(self.array, self.key, values)
        return self.array


def at(x):
    return Array(x) if isinstance(x, np.ndarray) else x.at


def cond(holds, if_true, if_false):
    if isinstance(holds, np.generic):
        return if_true() if holds else if_false()
    return gd.cond(holds, if_true, if_false)


def repeat(passes, body, x):
    if not isinstance(x, np.ndarray):
        return gd.fori_loop(0, passes, body, x)
    return functools.reduce(lambda x, t: body(t, x), range(passes), x)


def now_and_then(x, k, row):
    def body(t, x):
        return cond(
            (k[2] + t) % 2 == 0, lambda: at(x)[t, k[:2]].add(row), lambda: at(x)[9, 3].set(row)
        )

    return repeat(3, body, x)


# Each takes two versions, three indices and a row, and gives new versions.
UPDATES = [
    lambda x, y, k, row: [at(x)[3, k[0]].set(row)],
    lambda x, y, k, row: [at(x)[:, k[:2]].add(row)],
    lambda x, y, k, row: [at(x)[5, 40:8:-9].add(y[0, k[2]])],
    lambda x, y, k, row: [at(z := at(x)[..., k[0]].add(row))[1, k[1]].set(z[2, k[2]] - x[2, 0])],
    lambda x, y, k, row: [at(x)[0, k].add(y[0, k]), at(y)[0, k[0]].set(x[0, k[1]])],
    lambda x, y, k, row: [z := at(x)[7, k[0]].add(row), at(z)[7, k[1]].add(z[7, k[2]])],
    lambda x, y, k, row: [cond(k[0] < 1, lambda: at(x)[2, k[1]].add(y[2, k[2]]), lambda: x)],
    lambda x, y, k, row: [repeat(3, lambda t, x: at(x)[t, k[t]].add(x[t - 1, k[0]]), x)],
    lambda x, y, k, row: [at(now_and_then(at(x)[1, k[0]].set(row), k, row))[2, k[1]].add(row)],
]
JITTED = [gd.jit(f) for f in UPDATES]
checksums = gd.jit(lambda x, weights: (x * weights).sum(2, dtype=gd.int32))


class Unreliable(Proxy):
    """Each launch fails with the probability `rate`."""

    rate = 0.0

    def __init__(self, target, seed):
        super().__init__(target)
        self._random = random.Random(seed)

    def _before(self, effect):
        if effect.kind == "launch" and self._random.random() < self.rate:
            raise gd.KernelFailed("on cue")


@contextlib.contextmanager
def interrupted(lines):
    """Ctrl-C comes after so many lines of the code that handles versions and runs plans."""
    files = ("runtime/versions.py", "runtime/in_place.py", "/executable.py", "gpu/run.py")

    def trace(frame, event, _):
        nonlocal lines
        # A `with` line is traced again before its lock is released, where no signal can come.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        lines -= event == "line" and not text.lstrip().startswith("with ")
        if not lines:
            lines = -1
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.endswith(files) else None)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(previous)


class World:
    """Live versions, each with the array that it must equal, shared by all threads."""

    def __init__(self, interpreter, seed):
        self.device = Unreliable(interpreter, seed)
        self.session, self.other = (gd.run(gd.open_session(self.device)).unwrap() for _ in range(2))
        self.lent = WEIGHTS[::-1].copy()
        programs = gd.upload(WEIGHTS), gd.upload(self.lent, copy=False)
        tensors = [gd.run(program, self.session).unwrap() for program in programs]
        self.versions = {0: (tensors[0], WEIGHTS), 1: (tensors[1], WEIGHTS[::-1])}

    def pick(self, rng):
        recent = list(self.versions.copy().values())
        return recent[-1] if rng.random() < 0.5 else rng.choice(recent)

    def update(self, rng):
        (x, a), (y, b), number = self.pick(rng), self.pick(rng), rng.randrange(len(UPDATES))
        k = np.array([rng.randrange(-4, 4) if rng.random() < 0.95 else 64 for _ in range(3)])
        row = np.arange(64, dtype=np.int32) + rng.randrange(1000)
        result = gd.run(JITTED[number].program(x, y, k, row), self.session)
        try:
            expected = UPDATES[number](a, b, k, row)
        except IndexError:
            assert is_on_cue(result) or isinstance(result.failure(), gd.InvalidArgument)
            return
        for pair in () if is_on_cue(result) else zip(result.unwrap(), expected, strict=True):
            self.versions[rng.random()] = pair

    def download(self, rng):
        x, expected = self.pick(rng)
        assert np.array_equal(gd.run(gd.download(x), self.session).unwrap(), expected)

    def read(self, rng):
        (x, expected), on = self.pick(rng), rng.choice([self.session] * 3 + [self.other])
        result = gd.run(checksums.program(x, WEIGHTS).flat_map(gd.download), on)
        if not is_on_cue(result):
            assert np.array_equal(result.unwrap(), (expected * WEIGHTS).sum(2, dtype=np.int32))

    def drop(self, rng):
        if others := [key for key in self.versions.copy() if key]:
            self.versions.pop(rng.choice(others), None)

    def play(self, seed, moves):
        rng = random.Random(seed)
        for _ in range(moves):
            (move,) = rng.choices([self.update, self.download, self.read, self.drop], [8, 1, 3, 3])
            with interrupted(rng.randrange(1, 300) if rng.random() < 0.2 else -1):
                move(rng)


def is_on_cue(result):
    return result == gd.GPUFailed(gd.KernelFailed("on cue"))


@short_and_long
def test_every_version_keeps_its_value(interpreter, request):
    count, moves = PLANS.get(interpreter, ON_SIMULATORS)
    for seed in seeds(request, count):
        world = World(interpreter, seed)
        world.device.rate = 0.05
        world.play(seed, moves)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(world.play, [f"{seed} {k}" for k in range(3)], [moves // 3] * 3))
        found = gd.run(gd.download([x for x, _ in world.versions.values()]), world.session).unwrap()
        for got, expected in zip(found, [a for _, a in world.versions.values()], strict=True):
            assert np.array_equal(got, expected), seed
        assert np.array_equal(world.lent, WEIGHTS[::-1]), seed
        world.versions.clear()
        gc.collect()  # An interrupt's traceback is in a cycle with the frames that hold tensors.
        assert (world.session.live_bytes, world.other.live_bytes) == (0, 0), seed
