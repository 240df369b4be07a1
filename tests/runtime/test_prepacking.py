"""`llvm` keeps the packed form of resident weights: the same bits, for memory that is counted."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.idle_memory import with_room
from gpudsl.interpreters import LLVM
from gpudsl.runtime import prepacking
from gpudsl.runtime.memory import MemoryTracker
from tests.machines import VARIANTS


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


X, W = normal(40, 320), normal(256, 320)
linear = gd.jit(lambda x, w: x @ w.T)


def opened(target=None):
    return gd.run(gd.open_session(target or LLVM(threads=2))).unwrap()


def resident(array, session, **options):
    return gd.run(gd.upload(array, **options), session).unwrap()


def call(f, session, *args):
    return gd.run(f.program(*args).flat_map(gd.download), session).unwrap()


def warmed(session, **options):
    w = resident(W, session, **options)
    for _ in range(2):
        call(linear, session, X, w)
    return w


FORMS = {
    "ragged": (lambda x, w: x @ w.T + 1, (700, 301), (251, 301)),
    "a slice": (lambda x, w: x @ w[3:, 5:], (19, 297), (300, 340)),
    "batched": (lambda x, w: x @ w.mT, (2, 3, 20, 270), (3, 90, 270)),
    "in a loop": (
        lambda x, w: gd.fori_loop(0, 3, lambda _, y: y @ w / 16, x),
        (24, 260),
        (260, 260),
    ),
}


@pytest.mark.parametrize(
    ("form", "machine"), [*((x, None) for x in FORMS), ("ragged", "llvm-baseline")]
)
def test_a_packed_copy_gives_the_same_bits(form, machine):
    (f, *shapes), session = FORMS[form], opened(VARIANTS.get(machine))
    f, (x, w) = gd.jit(f), (normal(*shape) for shape in shapes)
    expected, held = call(f, session, x, w), resident(w, session)
    np.testing.assert_allclose(expected, call(f, "cpu", x, w), atol=1e-3)
    for calls in range(3):
        np.testing.assert_array_equal(call(f, session, x, held), expected)
        assert (session.live_bytes > w.nbytes) == (calls > 0)


def test_later_calls_of_any_size_read_the_one_copy():
    w = warmed(session := opened())
    (connection,) = session._connections()
    (version,) = connection._allocations.values()
    version.content.allocation.buffer = np.zeros_like(W)  # Only the copy has the weights now.
    np.testing.assert_allclose(call(linear, session, X[:23], w), X[:23] @ W.T, atol=1e-3)
    assert session.live_bytes == 2 * W.nbytes
    del w, version
    assert session.live_bytes == 0


def test_an_update_in_place_drops_the_copy_and_both_versions_stay_right():
    old = warmed(session := opened())
    new = gd.run(gd.compute(old.at[5].set(2.0)), session).unwrap()
    assert session.live_bytes < 1.1 * W.nbytes
    updated = np.where(np.arange(len(W))[:, None] == 5, np.float32(2), W)
    for w, array in [(new, updated)] * 3 + [(old, W)] * 3 + [(new, updated)]:
        np.testing.assert_array_equal(call(linear, session, X, w), call(linear, session, X, array))


@pytest.mark.parametrize("case", ["a limit", "lent", "over budget"])
def test_nothing_is_kept(case, monkeypatch):
    if case == "over budget":
        monkeypatch.setattr(prepacking, "_budget", MemoryTracker(W.nbytes - 1))
    session = opened(LLVM(threads=2, memory_limit=1 << 30 if case == "a limit" else None))
    w = warmed(session, copy=case != "lent")
    np.testing.assert_array_equal(call(linear, session, X, w), call(linear, session, X, W))
    assert session.live_bytes == W.nbytes


def test_the_copies_of_many_views_are_bounded():
    w = warmed(session := opened())
    for start in range(1, 6):
        call(gd.jit(lambda x, w, start=start: x @ w[start:].T), session, X, w)
    assert session.live_bytes <= 3.5 * W.nbytes


def test_a_failed_allocation_frees_the_copies():
    _w = warmed(session := opened())

    def allocate():
        if session.live_bytes > W.nbytes:
            raise MemoryError
        return session.live_bytes

    assert session.live_bytes == 2 * W.nbytes
    assert with_room(allocate) == W.nbytes


def test_threads_share_one_copy():
    w = resident(W, session := opened())
    expected = call(linear, session, X, W)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: call(linear, session, X, w), range(16)):
            np.testing.assert_array_equal(got, expected)
    assert session.live_bytes == 2 * W.nbytes
