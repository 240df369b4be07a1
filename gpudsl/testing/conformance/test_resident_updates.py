"""Updates of large resident tensors: whoever gets the buffer, every version keeps its value."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing import Faulty
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

TABLE = (np.arange(8 * 128 * 64, dtype=np.float32) % 1021).reshape(8, 128, 64)
ROW = np.arange(64, dtype=np.float32)


@pytest.fixture
def session(interpreter):
    opened = value(gd.run(gd.open_session(interpreter)))
    yield opened
    value(gd.run(gd.close_session(opened)))


def computed(tree, on):
    return value(gd.run(gd.compute(tree), on))


def downloaded(tree, on):
    return value(gd.run(gd.download(tree), on))


def with_row(table, key, row):
    table = table.copy()
    table[key] = row
    return table


@gd.jit
def set_row(x, i, row):
    return x.at[1, i].set(row)


def test_each_kind_of_update_leaves_the_old_tensor(session):
    some = np.array([5, -1, 5])

    def update(xs, i, some):
        return [
            xs[0].at[:, i].set(ROW),
            xs[1].at[..., some].add(1.0),
            xs[2].at[2, 100:3:-7].multiply(2.0).at[i, i].max(500.0),
            xs[3].reshape(-1, 64).at[i + gd.arange(3)].min(ROW).reshape(TABLE.shape),
            xs[4].at[3, some].add(1.0),
        ]

    olds = [TABLE] * 4 + [np.tile(TABLE, 2).astype(np.float16)]
    news = [x.copy() for x in olds]
    news[0][:, 3] = ROW
    np.add.at(news[1], (..., some), 1)
    news[2][2, 100:3:-7] *= 2
    news[2][3, 3] = np.maximum(news[2][3, 3], 500)
    news[3][0, 3:6] = np.minimum(news[3][0, 3:6], ROW)
    np.add.at(news[4], (3, some), 1)

    xs = [value(gd.run(gd.upload(x), session)) for x in olds]
    ys = value(gd.run(gd.jit(update).program(xs, np.int32(3), some), session))
    for tensors, arrays in [(xs, olds), (ys, news)] * 2:
        for found in downloaded(tensors, session), downloaded([x * 1 for x in tensors], session):
            for got, expected in zip(found, arrays, strict=True):
                assert_same(got, expected)


def test_a_cache_is_read_and_returned(session):
    @gd.jit
    def step(cache, at, token):
        layers = []
        for keys in cache:
            layers.append(keys.at[:, at].set(token))
            token = layers[-1].max(axis=(0, 1)) + 1
        return layers, token

    caches = [[value(gd.run(gd.upload(TABLE), session)) for _ in range(2)]]
    expected = [[TABLE, TABLE]]
    for at in range(3):
        cache, token = value(gd.run(step.program(caches[-1], np.int32(at), ROW * 99), session))
        first = with_row(expected[-1][0], np.s_[:, at], ROW * 99)
        second = with_row(expected[-1][1], np.s_[:, at], first.max(axis=(0, 1)) + 1)
        assert_same(downloaded(token, session), second.max(axis=(0, 1)) + 1)
        caches.append(cache)
        expected.append([first, second])
    assert_same(np.array(downloaded(caches, session)), np.array(expected))


def test_versions_are_used_together_and_elsewhere(session, interpreter):
    old = value(gd.run(gd.upload(TABLE), session))
    new = computed(old.at[0, 0].set(-1.0), session)
    assert downloaded((old - new).sum(), session) == (TABLE[0, 0] + 1).sum()
    assert_same(downloaded(-new, interpreter), -with_row(TABLE, (0, 0), -1))
    both = computed([new.at[0, 1].set(-2.0), new, new.at[0, 2].set(-3.0)], session)
    assert_same(downloaded(-new, interpreter), -with_row(TABLE, (0, 0), -1))
    corners = [downloaded(x, "cpu")[0, :3, 0].tolist() for x in (old, *both)]
    assert corners == [[0, 64, 128], [-1, -2, 128], [-1, 64, 128], [-1, 64, -3]]


@pytest.mark.parametrize("copy", [False, True])
def test_an_update_changes_no_array_and_no_program(session, copy):
    array = TABLE.copy()
    program = gd.upload(array, copy=copy)
    first, second = (value(gd.run(program, session)) for _ in range(2))
    value(gd.run(set_row.program(first, np.int32(0), -ROW), session))
    third = value(gd.run(program, session))
    del program
    value(gd.run(set_row.program(second, np.int32(0), -ROW), session))
    for found in array, *downloaded([first, second, third], session):
        assert_same(found, TABLE)


def test_a_failed_call_changes_nothing(session):
    @gd.jit
    def f(x, i, j, k):
        read = x[0, 0, i]
        x = x.at[:, j].add(read + 1)
        return x, x[0, k]

    x = value(gd.run(gd.upload(TABLE), session))
    for indices, bad in [((0, 1, 300), 300), ((0, 200, 300), 200), ((100, 200, 300), 100)]:
        arguments = x, *map(np.int32, indices)
        error = gd.run(f.program(*arguments), session).failure()
        expected = gd.run(f.program(*arguments), "cpu").failure()
        assert (error, error.where) == (expected, expected.where)
        assert f"index {bad} " in error.message
        assert_same(downloaded(x, session), TABLE)
        assert_same(downloaded(-x, session), -TABLE)


@pytest.mark.parametrize("nth", [1, 2, 3, 4])
def test_a_device_that_stops_launching_loses_no_tensor(interpreter, nth):
    faulty = Faulty(interpreter, "launch", nth, times=None)
    x = value(gd.run(gd.upload(TABLE), faulty))
    results = [gd.run(set_row.program(x, np.int32(k), ROW), faulty) for k in range(4)]
    assert isinstance(results[-1].failure(), gd.KernelFailed)
    assert_same(downloaded(x, faulty), TABLE)
    for k, result in enumerate(results):
        if isinstance(result, gd.GPUSuccess):
            assert_same(downloaded(result.unwrap(), faulty), with_row(TABLE, (1, k), ROW))


def test_threads_update_one_tensor(session):
    x = value(gd.run(gd.upload(TABLE), session))

    def work(k):
        y = value(gd.run(set_row.program(x, np.int32(k), ROW), session))
        return downloaded([x, y], session)

    with ThreadPoolExecutor(4) as pool:
        for k, (old, new) in enumerate(pool.map(work, range(12))):
            assert_same(old, TABLE)
            assert_same(new, with_row(TABLE, (1, k), ROW))
    x = None
    assert session.live_bytes == 0
