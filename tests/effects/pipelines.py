"""Random pipelines as plain data, each with two meanings: a gpudsl value, and sequential Python."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from functools import partial

import numpy as np
from hypothesis import strategies as st

import gpudsl as gd
from gpudsl.base.threads import Worker

KINDS = [gd.Other, gd.OutOfMemory, gd.TimedOut]
numbers = st.integers(0, 5)
only = st.sampled_from([gd.GPUError, *KINDS])


def node(name, *parts):
    return st.tuples(st.just(name), *parts)


failures = node("fail", st.sampled_from(KINDS), numbers)
simple = node("pure", numbers) | failures | node("device", numbers) | node("slow", numbers)


def streams_of(programs):
    stages = st.one_of(
        node("map", numbers),
        node("through", st.lists(programs, min_size=1, max_size=3)),
        node("filter", st.integers(2, 3)),
        node("take", st.integers(0, 4)),
        node("batch", st.integers(1, 3)),
        node("prefetch", st.integers(1, 3)),
        node("prefetch", st.just(1)),
        node("ensure", simple),
        node("recover", only, st.lists(numbers, max_size=2)),
    )
    sources = node("of", st.lists(numbers, max_size=5)) | node("unfold", numbers)
    return st.tuples(sources, st.lists(stages, max_size=6))


def _composite(inner):
    several = st.lists(inner, max_size=4)
    return st.one_of(
        node("sequence", several),
        node("parallel", several, st.none() | st.integers(1, 3)),
        node("parallel", several, st.none()),
        node("recover", inner, only, inner),
        node("ensure", inner, inner),
        node("finally", inner, inner),
        node("bracket", inner, inner, simple),
        node("session", inner),
        node("retry", inner, st.integers(0, 2), only),
        node("patient", inner),
        node("fold", streams_of(inner)),
    )


leaves = simple | node("hang") | node("out of range")
programs = st.recursive(leaves, _composite, max_leaves=10)
streams = streams_of(st.recursive(leaves, _composite, max_leaves=3))


def workers():
    return [x for x in threading.enumerate() if isinstance(x, Worker)]


def forever():
    return gd.defer(lambda: time.sleep(0.0002)).flat_map(lambda _: forever())


def count_down(state):
    """The state has a tensor, so that a stream which is kept too long shows in `live_bytes`."""
    n, ballast = state
    return gd.pure((n, (n - 1, ballast + 1)) if n else None)


class World:
    """Builds gpudsl values, and records what they acquire and release.

    `on_tick` is called from the callbacks, so that a test can cancel at any of them.
    """

    def __init__(self, on_tick=lambda: None, *, concurrent=True):
        self.on_tick, self.concurrent = on_tick, concurrent
        self.acquired, self.released, self.sessions = [], [], []
        self._names = itertools.count()

    def assert_clean(self):
        assert Counter(self.released) == dict.fromkeys(self.acquired, 1)
        assert all(x.closed and x.live_bytes == 0 for x in self.sessions)
        assert not workers()

    def tick(self, value):
        self.on_tick()
        return value

    def acquire(self, value=None):
        self.acquired.append(name := next(self._names))
        return self.tick((name, value))

    def release(self, resource):
        return gd.defer(lambda: self.released.append(self.tick(resource[0])))

    def program(self, tree):
        make = self.program
        match tree:
            case "pure", n:
                return gd.defer(partial(self.tick, n))
            case "slow", n:
                return gd.defer(lambda: time.sleep(n / 5000) or self.tick(n))
            case "fail", kind, n:
                return gd.defer(lambda: self.tick(gd.fail(kind(str(n)))))
            case "device", n:
                x = gd.upload(np.int32([n, 1])).map(self.tick)
                return x.flat_map(lambda x: gd.download(x.sum())).map(int)
            case ("out of range",):
                return gd.upload(np.int32([7])).flat_map(lambda x: gd.download(x[x]))
            case ("hang",):
                return forever().timeout(0.001)
            case "patient", body:
                return make(body).timeout(3600)
            case "parallel", branches, limit if self.concurrent:
                return gd.parallel(map(make, branches), limit=limit).map(weighted)
            case "sequence" | "parallel", steps, *_:
                return gd.sequence(map(make, steps)).map(weighted)
            case "recover", body, kinds, handler:
                return make(body).recover(lambda _: self.tick(make(handler)), kinds)
            case "ensure", body, cleanup:
                return make(body).ensure(make(cleanup))
            case "finally", body, cleanup:
                return gd.do(self._with_finally)(make(body), make(cleanup))
            case "bracket", acquire, use, release:
                return gd.bracket(
                    make(acquire).map(self.acquire),
                    lambda resource: make(use).map(lambda n: n + resource[1]),
                    lambda resource: make(release).ensure(self.release(resource)),
                )
            case "session", body:
                return gd.with_session("cpu", lambda x: self.sessions.append(x) or make(body))
            case "retry", body, times, kinds:
                return make(body).retry(times, only=kinds)
            case "fold", stream:
                return self.stream(stream).fold(lambda total, n: self.tick(3 * total + n), 1)

    def _with_finally(self, body, cleanup):
        resource = self.acquire()
        try:
            return (yield from body)
        finally:
            try:
                yield from cleanup
            finally:
                yield from self.release(resource)

    def _generate(self, items):
        resource = self.acquire()
        try:
            yield from items
        finally:
            self.released.append(resource[0])

    def stream(self, tree):
        (kind, source), stages = tree
        if kind == "of":
            stream = gd.Stream.of(partial(self._generate, source))
        else:
            stream = gd.Stream.unfold((source, gd.zeros(3)), count_down)
        for stage in stages:
            stream = self._stage(stream, stage)
        return stream

    def _stage(self, stream, stage):
        match stage:
            case "map", k:
                return stream.map(lambda n: self.tick(n + k))
            case "through", options:
                return stream.through(lambda n: self.program(pick(options, n)).map(n.__add__))
            case "filter", k:
                return stream.filter(k.__rmod__)
            case "take", n:
                return stream.take(n)
            case "batch", n:
                return stream.batch(n).map(weighted)
            case "prefetch", n:
                return stream.prefetch(n) if self.concurrent else stream
            case "ensure", cleanup:
                return stream.ensure(self.program(cleanup))
            case "recover", kinds, items:
                return stream.recover(lambda _: self.stream((("of", items), [])), kinds)


def weighted(values):
    return sum(k * x for k, x in enumerate(values, 1))


def pick(options, n):
    return options[n % len(options)]


def outcome_of(action):
    try:
        return gd.GPUSuccess(action())
    except gd.GPUError as error:
        return gd.GPUFailed(error)


def then_clean_up(body, cleanup):
    """The first failure wins."""
    first, second = outcome_of(body), outcome_of(cleanup)
    for outcome in (first, second):
        if isinstance(outcome, gd.GPUFailed):
            raise outcome.failure()
    return first.unwrap()


def model(tree):
    """What a program gives, in plain sequential Python. It raises a failure."""
    match tree:
        case "pure" | "slow", n:
            return n
        case "fail", kind, n:
            raise kind(str(n))
        case "device", n:
            return n + 1
        case ("out of range",):
            raise gd.InvalidArgument("index 7 is out of range for axis 0 of length 1")
        case ("hang",):
            raise gd.TimedOut("the program did not end within 0.001 s")
        case "patient" | "session", body:
            return model(body)
        case "sequence" | "parallel", steps, *_:
            return weighted([model(step) for step in steps])
        case "recover", body, kinds, handler:
            with contextlib.suppress(kinds):
                return model(body)
            return model(handler)
        case "ensure", body, cleanup:
            return then_clean_up(partial(model, body), partial(model, cleanup))
        case "finally", body, cleanup:
            try:
                return model(body)
            finally:
                model(cleanup)
        case "bracket", acquire, use, release:
            return model(acquire) + then_clean_up(partial(model, use), partial(model, release))
        case "retry", body, _, _:
            return model(body)
        case "fold", stream:
            items, total = [], 1
            model_stream(stream, items)
            for n in items:
                total = 3 * total + n
            return total


def model_stream(tree, seen):
    """Appends a stream's items to `seen`, and raises its failure."""
    (kind, source), stages = tree
    items, cleanups = iter(source if kind == "of" else range(source, 0, -1)), []
    for stage in stages:
        if stage[0] == "ensure":
            cleanups.append(stage[1])
        elif stage[0] == "recover":
            own, cleanups = cleanups, []
            items = _recovered(items, own, *stage[1:])
            cleanups.append(own)
        else:
            items = _model_stage(items, stage)
    then_clean_up(lambda: [seen.append(n) for n in items], partial(_clean_up, cleanups))


def _clean_up(cleanups):
    if cleanups:
        first = cleanups.pop(0)
        action = partial(_clean_up if isinstance(first, list) else model, first)
        then_clean_up(action, partial(_clean_up, cleanups))


def _recovered(items, cleanups, kinds, rest):
    try:
        try:
            yield from items
        except kinds:
            outcome_of(partial(_clean_up, cleanups))
            raise
        _clean_up(cleanups)
    except kinds:
        yield from rest


def _model_stage(items, stage):
    match stage:
        case "map", k:
            return (n + k for n in items)
        case "through", options:
            return (n + model(pick(options, n)) for n in items)
        case "filter", k:
            return (n for n in items if n % k)
        case "take", n:
            return itertools.islice(items, n)
        case "batch", n:
            return map(weighted, iter(lambda: list(itertools.islice(items, n)), []))
        case "prefetch", _:
            return items
