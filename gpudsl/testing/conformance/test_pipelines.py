"""Tensors pass between concurrent branches and stages, and cancellation leaves a session usable."""

import numpy as np

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same

ROWS = np.random.default_rng(0).integers(0, 9, (12, 500)).astype(np.float32)


def test_branches_and_a_prefetched_stream_share_a_session(interpreter):
    add = gd.jit(lambda total, row, weights: total + row * weights)

    def total(weights, rows):
        stream = gd.Stream.of(rows).through(gd.upload).prefetch(2)
        return stream.fold(lambda sum, row: add.program(sum, row, weights), weights)

    def halves(weights):
        return gd.parallel([total(weights, ROWS[:6]), total(weights, ROWS[6:])])

    session = gd.run(gd.open_session(interpreter)).unwrap()
    program = gd.upload(ROWS[0]).flat_map(halves).flat_map(gd.download)
    for found, rows in zip(gd.run(program, session).unwrap(), (ROWS[:6], ROWS[6:]), strict=True):
        assert_same(found, (1 + rows.sum(axis=0)) * ROWS[0])
    assert session.live_bytes == 0


def test_a_bad_index_in_a_branch_or_a_stage_comes_in_order(interpreter):
    take = gd.jit(lambda x, at: x[at])
    steps = [take.program(ROWS[0], np.int32([at])) for at in (1, 600, 700)]
    expected = gd.run(gd.sequence(steps), "cpu")
    assert gd.run(gd.parallel(steps), interpreter) == expected
    stream = gd.Stream.of(steps).through(lambda step: step).prefetch(3).through(gd.download)
    assert list(gd.iterate(stream, interpreter)) == [gd.GPUSuccess(ROWS[0, 1]), expected]


def test_a_deadline_ends_an_endless_stream_and_frees_its_tensors(interpreter):
    session = gd.run(gd.open_session(interpreter)).unwrap()
    endless = gd.upload(ROWS[0]).flat_map(
        lambda start: gd.Stream.unfold(start, lambda x: gd.pure((x, -x))).prefetch(1).drain()
    )
    assert isinstance(gd.run(endless.timeout(0.1), session).failure(), gd.TimedOut)
    assert session.live_bytes == 0
    assert_same(gd.run(gd.download(-gd.asarray(ROWS[0])), session).unwrap(), -ROWS[0])
