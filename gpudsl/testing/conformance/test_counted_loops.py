"""`scan_loop`, and `fori_loop` with a step, against Python's own loops."""

import numpy as np

import gpudsl as gd
from gpudsl.base import trees
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_control import X, line

GRID = np.arange(-20, 20, dtype=np.int16).reshape(8, 5)


def mapped(f, *given):
    leaves = zip(*(trees.flatten(tree)[0] for tree in given), strict=True)
    results = [None if xs[0] is None else f(*xs) for xs in leaves]
    return trees.unflatten(trees.flatten(given[0])[1], results)


def python_scan(body, carry, xs=None, *, length=None, reverse=False):
    ys = [None] * (length or len(trees.flatten(xs)[0][0]))
    for i in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[i] = body(carry, mapped(lambda x, i=i: x[i], xs))
    return carry, mapped(lambda *each: np.stack(each), *ys)


def assert_trees(got, expected):
    got, expected = trees.by_path(got), trees.by_path(expected)
    assert got.keys() == expected.keys()
    for path, each in expected.items():
        if each is None or isinstance(each, trees.Outline):
            assert got[path] == each, path
        else:
            assert_same(got[path], np.asarray(each), path)


def test_scans_go_in_order(subject):
    def scans(scan, x, grid):
        def record(state, given):
            total = state["total"] * 2 - given["row"]
            new = {"total": total, "count": state["count"] + 1, "nothing": None}
            return new, (total.T, {"is_high": given["x"] > 3, "count": state["count"]}, None)

        def nested(outer, row):
            return scan(lambda c, x: (c - x, c * 2), outer, row, reverse=True)

        state = {"total": grid[0], "count": 0, "nothing": None}
        return {
            "filter": scan(lambda c, x: (0.5 * c + x,) * 2, 0.0, x),
            "reverse": scan(lambda c, x: (0.5 * c - x, c), x[0], x, reverse=True),
            "trees": scan(record, state, {"row": grid, "x": x, "nothing": None}),
            "no xs": scan(lambda s, _: ((s[1], s[0] + s[1]), s[0]), (0, 1), length=10),
            "no ys": scan(lambda c, x: (c * 2 + x, None), x, x, length=8),
            "no carry": scan(lambda c, row: (c, row[::-1] * 2), None, grid),
            "host xs": scan(lambda c, x: (c + x, c), x[0], X[::-1]),
            "views": scan(lambda c, x: (c + x, (x, x)), grid[:, 0], grid.T[::2]),
            "constant ys": scan(lambda c, _: (c, (x, 7, True)), x[0], length=3),
            "one pass": scan(lambda c, x: (c + x, c), x[1], x[:1], reverse=True),
            "no elements": scan(lambda c, x: (c + 1, x), x[0], grid[:, :0]),
            "old carry": scan(lambda c, _: (c[::-1] + x, c), x, length=4),
            "nested": scan(nested, grid[0, 0], grid),
        }

    assert_trees(
        subject(lambda *xs: scans(gd.scan_loop, *xs), X, GRID), scans(python_scan, X, GRID)
    )


def test_a_scan_of_no_passes_gives_its_carry_and_empty_stacks(subject):
    def f(x, rows, at):
        def body(total, row):
            return total + x[at], (row, total)

        return [gd.scan_loop(body, 2, rows, reverse=reverse) for reverse in (False, True)]

    expected = np.float32(2), (GRID[:0], X[:0])
    assert_trees(subject(f, X, GRID[:0], np.int32(99)), [expected] * 2)


def test_a_scan_fails_at_its_first_bad_pass(subject):
    lines = {}

    def f(x, positions, reverse):
        def body(total, at):
            lines["body"], found = line(), x[at]
            return total, found

        return gd.scan_loop(body, 0, positions, reverse=reverse)[1]

    for reverse, index in ((False, 8), (True, -9)):
        error = gd.jit(f, on=subject.target)(X, np.int32([0, 8, 1, -9, 2]), reverse).failure()
        assert error == gd.InvalidArgument(f"index {index} is out of range for axis 0 of length 8")
        assert error.where == lines["body"]


def visits(lower, upper, step):
    """How many values the counter takes, and the first four as uint64."""

    def body(i, carry):
        count, seen = carry
        return count + 1, gd.where(gd.arange(4) == count, i.astype(gd.uint64), seen)

    return gd.fori_loop(lower, upper, body, (0, gd.zeros(4, gd.uint64)), step=step)


def assert_visits(got, lower, upper, step):
    values = [i % 2**64 for i in range(int(lower), int(upper), step)]
    expected = len(values), [*values, 0, 0, 0, 0][:4]
    assert (int(got[0]), got[1].tolist()) == expected, (lower, upper, step)


def test_constant_bounds_and_a_step_count_as_range_does(subject):
    ranges = [
        (1, 10, 3),
        (9, -1, -1),
        (3, 5, -2),
        (0, 5, 10**30),
        (-(2**63), 2**63 - 1, 2**63 - 1),
        (2**63 - 1, -(2**63), -(2**63) - 5),
        (np.int8(-128), np.int8(127), 200),
        (np.uint8(255), np.uint8(0), -1),
        (np.uint8(4), -1, -2),
        (np.uint64(2**64 - 9), 2**64 - 1, 5),
        (np.uint64(4), -1, -2),
    ]
    for got, each in zip(subject(lambda: [visits(*x) for x in ranges]), ranges, strict=True):
        assert_visits(got, *each)


def test_tensor_bounds_and_a_step_count_as_range_does(subject):
    steps = {
        np.int8: (3, -1, -200),
        np.uint8: (100, -7, 256),
        np.int64: (2**62 + 1, -(2**63), 2**64),
        np.uint64: (2**63, -(2**62)),
    }
    kinds = [(dtype, step) for dtype in steps for step in steps[dtype]]

    def f(bounds, n):
        counted = [visits(*bounds[dtype.__name__], step) for dtype, step in kinds]
        return counted, [visits(n, -1, step) for step in (-1, -3)]

    def landmarks(dtype):
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([least, least + 1, least + 100, greatest - 1, greatest], dtype)

    jitted = gd.jit(f, on=subject.target)
    for n, (first, last) in enumerate([(0, 4), (4, 0), (3, 4), (1, 0), (2, 2), (0, 2), (3, 1)]):
        bounds = {dtype.__name__: landmarks(dtype)[[first, last]] for dtype in steps}
        counted, through_zero = value(jitted(bounds, np.uint64(n)))
        for got, (dtype, step) in zip(counted, kinds, strict=True):
            assert_visits(got, *bounds[dtype.__name__], step)
        for got, step in zip(through_zero, (-1, -3), strict=True):
            assert_visits(got, n, -1, step)
