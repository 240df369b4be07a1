"""A GPU's bounds checks are read late, and programs still mean what they do on the oracle."""

import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudsl as gd
from gpudsl.interpreters import CUDA
from gpudsl.runtime import deferred

ON = "cuda-sim"
DATA = np.arange(8, dtype=np.int32)
GOOD, BAD, WORSE = (np.array([1, n]) for n in (2, 8, 9))
take = gd.jit(lambda x, i: x[i])


@pytest.fixture
def log(monkeypatch):
    """The size of each read from the device, as it happens."""
    kind, reads = type(CUDA(simulate=True).driver(0)), []
    read = kind.read
    monkeypatch.setattr(kind, "read", lambda s, x, to: reads.append(to.size) or read(s, x, to))
    return reads


def gather(i):
    return take.program(DATA, i)


def same_as_on_the_oracle(program):
    found, expected = (gd.run(program, on) for on in (ON, "cpu"))
    assert found == expected
    if isinstance(found, gd.GPUFailed):
        assert found.failure().where == expected.failure().where
    return found


@pytest.mark.parametrize("f", [take, gd.jit(take, on=ON)])
def test_gathers_do_not_wait_for_the_device(log, f):
    @gd.do
    def chain():
        x = yield from gd.upload(DATA)
        for _ in range(10):
            x = yield from f.program(x, DATA[::-1].copy())
            x = yield from gd.compute(x[x])
        assert not log
        return (yield from gd.download(x))

    assert gd.run(chain(), ON).unwrap().shape == (8,)
    assert len(log) == 21


def test_only_so_many_checks_are_pending(log, monkeypatch):
    monkeypatch.setattr(deferred, "_MOST_PENDING", 3)
    seen = []
    steps = gd.traverse(lambda i: gather(i).map(seen.append), [GOOD] * 4 + [BAD] + [GOOD] * 20)
    assert "index 8" in gd.run(steps, ON).failure().message
    assert len(seen) == 7


def test_the_first_failure_is_reported_though_its_result_is_dropped():
    program = gather(BAD).flat_map(lambda _: gather(WORSE)).map(lambda _: 1)
    assert "index 8" in same_as_on_the_oracle(program).failure().message
    assert same_as_on_the_oracle(gather(BAD)).failure().where.startswith(__file__)
    same_as_on_the_oracle(gather(BAD).flat_map(lambda _: gd.fail(gd.Other("later"))))
    same_as_on_the_oracle(gather(BAD).map(lambda _: 1 / 0))
    same_as_on_the_oracle(gather(BAD).map(lambda _: sys.exit(0)))
    same_as_on_the_oracle(gather(BAD).flat_map(lambda _: gd.download(gd.asarray(DATA)[DATA + 9])))


def test_a_try_takes_its_own_failures_and_no_earlier_one():
    cleaned = []

    def guarded(i):
        try:
            yield from gather(i)
        except gd.InvalidArgument:
            return "caught"
        finally:
            cleaned.append((yield from gd.pure(1)))
        return "passed"

    @gd.do
    def delegating(before, within):
        yield from gather(before)
        return (yield from guarded(within))

    for before, within in [(GOOD, GOOD), (GOOD, BAD), (BAD, GOOD), (BAD, WORSE)]:
        same_as_on_the_oracle(gather(before).flat_map(lambda _, i=within: gd.do(guarded)(i)))
        cleaned.clear()
        same_as_on_the_oracle(delegating(before, within))
        assert cleaned


def test_a_handler_that_takes_everything_cannot_lose_an_earlier_failure():
    def careless():
        try:
            yield from gather(GOOD)
        except BaseException:
            return "caught"

    @gd.do
    def delegating():
        yield from gather(BAD)
        return (yield from careless())

    same_as_on_the_oracle(delegating())
    same_as_on_the_oracle(gather(BAD).flat_map(lambda _: gd.do(careless)()).attempt())


def test_a_failed_run_closes_no_session():
    session = gd.run(gd.open_session(ON)).unwrap()
    same_as_on_the_oracle(gather(BAD).flat_map(lambda _: gd.close_session(session)))
    assert not session.closed


def test_a_call_within_a_traced_function_keeps_its_failure_to_itself():
    first = gd.jit(lambda x: x[0], on=ON)

    def traced(x):
        return x + first(gd.asarray(DATA)[gd.asarray(BAD) + 0]).value_or(5)

    program = gd.defer(lambda: gd.jit(traced).program(DATA)).flat_map(gd.download)
    assert gd.run(program, ON).unwrap().tolist() == (DATA + 5).tolist()


def test_what_was_acquired_is_released():
    events = []

    def note(event):
        return gd.defer(lambda: events.append(event))

    use = gather(GOOD).recover(lambda _: note("handled")).ensure(note("released"))
    program = gather(BAD).flat_map(lambda _: note("acquired")).flat_map(lambda _: use)
    assert "index 8" in gd.run(program, ON).failure().message
    assert events == ["acquired", "released"]


def test_a_tensor_that_escapes_a_failed_run_gives_the_failure_and_never_garbage():
    kept = []
    program = gd.traverse(lambda i: gather(i).map(kept.append), [GOOD, BAD, GOOD])
    error = gd.run(program, ON).failure()
    assert gd.run(gd.download(kept[0])).unwrap().tolist() == [1, 2]
    for x in kept[1:]:
        assert gd.run(gd.download(x)).failure() == error
        assert gd.jit(lambda x: x + 1, on=ON)(x).failure() == error
        assert gd.run(gd.compute(x + 1), "cpu").failure() == error
        with pytest.raises(gd.InvalidArgument, match="index 8"):
            x.__dlpack__(dl_device=(1, 0))


def test_only_tensors_that_depend_on_a_check_share_its_failure():
    kept, double = {}, gd.jit(lambda x: x * 2)

    @gd.do
    def caching():
        bad = yield from gather(BAD)
        weights = yield from gd.upload(DATA)
        for _ in range(2):  # The second call is warm.
            kept["good"] = weights = yield from double.program(weights)
            kept["bad"] = bad = yield from double.program(bad)
        kept["moved"] = yield from gd.compute(bad).on(gd.run(gd.open_session(ON)).unwrap())

    error = gd.run(caching(), ON).failure()
    assert gd.run(gd.download(kept["good"])).unwrap().tolist() == (4 * DATA).tolist()
    assert [gd.run(gd.download(kept[x])).failure() for x in ("bad", "moved")] == [error] * 2


def test_a_callback_or_a_thread_that_reads_a_tensor_settles_it():
    seen = []

    def peek(x):
        thread = threading.Thread(target=lambda: seen.append(gd.run(gd.download(x))))
        thread.start()
        thread.join()
        seen.append(gd.jit(lambda x: x + 1, on=ON)(x))
        return gd.run(gather(WORSE), ON)

    error = gd.run(gather(BAD).map(peek), ON).failure()
    assert [x.failure() for x in seen] == [error] * 2
    assert "index 8" in error.message
    assert "index 9" in gd.run(gather(GOOD).map(peek), ON).unwrap().failure().message


def test_garbage_never_reaches_a_loop_that_might_not_end():
    count_down = gd.jit(lambda x: gd.while_loop(lambda n: n != 0, lambda n: n - 2, x.sum() * 2 + 1))
    same_as_on_the_oracle(gather(BAD).flat_map(count_down.program))


def test_an_update_in_place_after_a_failure_leaves_the_old_tensor():
    old = gd.run(gd.upload(np.zeros((1 << 10, 1 << 7), np.float32)), ON).unwrap()
    store = gd.jit(lambda x, i, j: x.at[i].set(gd.asarray(DATA)[j].sum().astype(x.dtype)))
    late = gather(BAD).flat_map(lambda i: store.program(old, i, GOOD))
    for program in (late, store.program(old, GOOD, BAD), store.program(old, GOOD << 9, GOOD)):
        same_as_on_the_oracle(program)
        assert not gd.run(gd.download(old)).unwrap().any()


@pytest.mark.parametrize(
    "update",
    [
        lambda x, i, row: x.at[:, i].set(row),
        lambda x, i, row: gd.dynamic_update_slice(x, row[None, None], i, axis=1),
    ],
)
def test_an_update_in_place_at_a_scalar_position_does_not_wait(log, update):
    store, row = gd.jit(update), np.ones(128, np.float32)
    old = gd.run(gd.upload(np.zeros((2, 256, 128), np.float32)), ON).unwrap()

    @gd.do
    def fill(*positions):
        x = old
        for i in positions:
            x = yield from store.program(x, np.int32(i), row)
        assert not log
        return x

    new = gd.run(fill(0, 255, 7), ON).unwrap()
    for bad in (256, -257):
        log.clear()
        same_as_on_the_oracle(fill(1, bad, 2))
    found = gd.run(gd.download([old, new])).unwrap()
    assert [np.flatnonzero(x.any(axis=(0, 2))).tolist() for x in found] == [[], [0, 7, 255]]


@gd.do
def _caught(body):
    try:
        return (yield from body)
    except gd.GPUError as error:
        return error.message


@gd.do
def _both(first, second):
    return (yield from first), (yield from second)


PROGRAMS = st.recursive(
    st.sampled_from([GOOD, GOOD, BAD, WORSE]).map(lambda i: gather(i).map(lambda _: 0))
    | st.just(gather(BAD).flat_map(gd.download).map(np.ndarray.tolist))
    | st.just(gd.fail(gd.Other("plain"))),
    lambda inner: st.one_of(
        st.builds(_both, inner, inner),
        st.builds(_caught, inner),
        st.builds(lambda p, q: p.recover(lambda e: q.map(lambda x: (e.message, x))), inner, inner),
        st.builds(gd.GPU.ensure, inner, inner),
        st.builds(gd.GPU.attempt, inner),
        st.lists(inner, max_size=3).map(gd.sequence),
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(PROGRAMS)
def test_any_nest_of_scopes_gives_the_oracles_outcome(program):
    same_as_on_the_oracle(program)
