"""Programs and results together: the `returns` library's names, and `yield from` a result."""

import numpy as np
import pytest
from returns import pointfree
from returns.iterables import Fold
from returns.pipeline import flow
from returns.primitives.exceptions import UnwrapFailedError
from returns.result import Failure, Result, Success

import gpudsl as gd

X = np.arange(3.0)
BAD = gd.fail(gd.Other("bad"))
square = gd.jit(lambda x: x @ x, "cpu")


def test_pointfree():
    program = flow(
        gd.GPU.from_value(X),
        pointfree.bind_result(square),
        pointfree.apply(gd.pure(lambda n: n + 1)),
        pointfree.bind(lambda n: gd.GPU.from_failure(gd.Other(f"{n:g}"))),
        pointfree.alt(lambda error: gd.OutOfMemory(error.message)),
        pointfree.lash(lambda error: gd.GPU.from_result(Success(error))),
        pointfree.bimap(lambda error: [error], gd.Other),
        pointfree.map_(tuple),
    )
    assert gd.run(program, "cpu").unwrap() == (gd.OutOfMemory("6"),)
    assert type(gd.run(gd.pure(X[0]).bind_result(square)).failure()) is gd.InvalidShape


def test_fold_runs_effects_in_order_and_stops_at_the_first_failure():
    log = []
    steps = [gd.defer(lambda n=n: log.append(n) or n) for n in range(2000)]
    assert gd.run(Fold.collect(steps, gd.pure(()))).unwrap() == tuple(log) == tuple(range(2000))
    assert gd.run(Fold.loop(steps[:4], gd.pure(0), lambda n: lambda sum: sum + n)).unwrap() == 6
    mixed = [steps[1], BAD, gd.fail(gd.OutOfMemory()), steps[2]]
    assert gd.run(Fold.collect(mixed, gd.pure(()))) == gd.GPUFailed(gd.Other("bad"))
    assert gd.run(Fold.collect_all(mixed, gd.pure(()))).unwrap() == (1, 2)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (BAD.alt(str), "must give a GPUError"),
        (BAD.alt(1), "alt takes a function"),
        (gd.pure(1).apply(abs), "must be a GPU program"),
        (gd.pure(1).apply(gd.pure(2)), "apply takes a function"),
        (gd.pure(1).bind_result(abs), "expected a GPUResult, not int"),
        (gd.GPU.from_result(Failure("text")), "takes a GPUError"),
    ],
)
def test_bad_input(program, words):
    assert words in gd.run(program).failure().message


def test_a_do_body_takes_results_as_it_takes_programs():
    def helper(x):
        return (yield from square(x))

    @gd.do
    def steps():
        found = [(yield from square(X)), (yield from helper(X)), (yield from Success(BAD))]
        try:
            yield from helper(X[0])
        except gd.InvalidShape:
            found.append("caught")
        return found

    assert gd.run(steps(), "cpu").unwrap() == [5, 5, BAD, "caught"]
    failure = gd.run(gd.do(helper)(X[0]), "cpu").failure()
    assert (failure, failure.where) == (square(X[0]).failure(), square(X[0]).failure().where)


def test_results_iterate_as_returns_has_them_do_anywhere_else():
    failed = gd.GPUFailed(gd.Other())

    def as_usual():
        assert [*Success(1)] == [1]
        assert Result.do(a + b for a in Success(1) for b in Success(2)) == Success(3)
        assert Result.do(a + b for a in Success(1) for b in failed) == failed
        assert Result.do(a for a in failed) == failed
        return True

    @gd.do
    def inside():
        assert Result.do(a for a in failed) == failed
        with pytest.raises(UnwrapFailedError):
            (value,) = failed
        (value,) = Success(1)
        return (yield from gd.pure(value and as_usual()))

    assert as_usual()
    assert gd.run(inside()).unwrap()
    with pytest.raises(UnwrapFailedError):
        list(failed)
