"""Concurrent programs and streams against a sequential model, failing or cancelled anywhere."""

import gc
import itertools
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpudsl as gd
from gpudsl.base.cancellation import Cancelled, CancelScope
from gpudsl.effects.machine import execute
from gpudsl.effects.outcomes import as_result
from gpudsl.effects.program import On
from tests.effects.pipelines import World, model, model_stream, outcome_of, programs, streams

law = settings(max_examples=150, suppress_health_check=[HealthCheck.too_slow])


@pytest.fixture(autouse=True)
def _no_collector():
    """Memory must come back without the help of the cycle collector."""
    gc.disable()
    yield
    gc.enable()


def run_in_session(world, program, scope=None):
    session = gd.run(gd.open_session("cpu")).unwrap()
    outcome = execute(On(program, session, None), scope=scope)
    assert session.live_bytes == 0
    world.assert_clean()
    return outcome


@law
@given(programs)
def test_a_program_gives_what_the_sequential_model_does(tree):
    for world in (World(), World(concurrent=False)):
        outcome = as_result(*run_in_session(world, world.program(tree)))
        assert outcome == outcome_of(lambda: model(tree))


@law
@given(st.lists(programs, max_size=5), st.none() | st.integers(1, 3))
def test_parallel_gives_what_sequence_gives(trees, limit):
    world = World()
    branches = list(map(world.program, trees))
    expected = gd.run(gd.sequence(branches), "cpu")
    assert as_result(*run_in_session(world, gd.parallel(branches, limit=limit))) == expected


@law
@given(streams)
def test_prefetch_changes_no_item_and_no_failure(tree):
    items = []
    end = outcome_of(lambda: model_stream(tree, items))
    expected = [*map(gd.GPUSuccess, items), *[end] * isinstance(end, gd.GPUFailed)]
    for world in (World(), World(concurrent=False)):
        stream = world.stream(tree)
        assert list(gd.iterate(stream, "cpu")) == expected
        assert as_result(*run_in_session(world, stream.collect())) == end.map(lambda _: items)


@law
@given(streams, st.integers(0, 3))
def test_closing_an_iterator_anywhere_releases_everything(tree, pulls):
    world, session = World(), gd.run(gd.open_session("cpu")).unwrap()
    iterator = gd.iterate(world.stream(tree), session)
    list(itertools.islice(iterator, pulls))
    iterator.close()
    world.assert_clean()
    assert (list(iterator), session.live_bytes) == ([], 0)


def assert_cancelled_or_unchanged(outcome, tree):
    if not isinstance(outcome.error, Cancelled):
        assert as_result(*outcome) == outcome_of(lambda: model(tree))


@law
@given(programs, st.integers(0, 12))
def test_cancelling_at_any_callback_releases_everything(tree, moment):
    scope, ticks = CancelScope(), itertools.count()
    world = World(lambda: next(ticks) == moment and scope.cancel())
    assert_cancelled_or_unchanged(run_in_session(world, world.program(tree), scope), tree)


EVERYTHING = (
    "bracket",
    ("device", 1),
    (
        "finally",
        ("session", ("fold", (("of", [1, 2]), [("prefetch", 1), ("ensure", ("pure", 0))]))),
        ("patient", ("parallel", [("pure", 1), ("bracket", *[("pure", 2)] * 3)], None)),
    ),
    ("pure", 0),
)


def test_cancelling_between_any_two_calls_releases_everything():
    cancelled = 0
    for moment in itertools.count(0, 3):
        world, scope, calls = World(), CancelScope(), itertools.count()
        program = world.program(EVERYTHING)

        def hook(_frame, event, _, calls=calls, moment=moment, scope=scope):
            if event == "call" and next(calls) == moment:
                scope.cancel()

        sys.setprofile(hook)
        try:
            outcome = execute(On(program, "cpu", None), scope=scope)
        finally:
            sys.setprofile(None)
        world.assert_clean()
        assert_cancelled_or_unchanged(outcome, EVERYTHING)
        cancelled += isinstance(outcome.error, Cancelled)
        if not scope.is_cancelled:
            break
    assert cancelled > 50
