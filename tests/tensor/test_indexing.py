"""The forms of an index, which are all compositions of a few primitives."""

import random

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
x = gd.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))
n = gd.asarray(np.uint8([1, 0, 1]))


def computed(tree, on="cpu"):
    return value(gd.run(gd.download(tree), on))


def random_key(rng, shape):
    """A key for NumPy, and the same with some of its arrays as tensors or lists."""
    common = [rng.choice([1, 2, 2, 3, 3, 0]) for _ in range(rng.randint(0, 2))]
    key = []
    for length in shape:
        kind = rng.choice(["int", "slice", "array", "array"]) if length else "slice"
        if kind == "slice":
            ends = [rng.choice([None, None, rng.randint(-5, 5)]) for _ in range(2)]
            key.append(slice(*ends, rng.choice([None, None, 2, -1, -2])))
        else:
            own = [rng.choice([1, size, size]) for size in common[rng.randint(0, 1) :]]
            found = np.random.default_rng(rng.getrandbits(32)).integers(-length, length, own)
            key.append(rng.randrange(-length, length) if kind == "int" else found.astype(np.int8))
    start = rng.randint(0, len(key))
    if rng.random() < 0.3:
        key[start : rng.randint(start, len(key))] = [...]
    elif rng.random() < 0.3:
        del key[start:]
    for _ in range(rng.choice([0, 0, 1, 2])):
        key.insert(rng.randint(0, len(key)), None)
    forms = [gd.asarray, gd.asarray, lambda a: a.tolist() if a.size else a, np.asarray]
    ours = [rng.choice(forms)(each) if isinstance(each, np.ndarray) else each for each in key]
    return tuple(key), tuple(ours)


@pytest.mark.parametrize(("on", "count"), [("cpu", 600), ("llvm", 25)])
def test_random_keys_pick_and_update_what_they_do_in_numpy(on, count):
    rng = random.Random(0)
    for _ in range(count):
        shape = [rng.choice([0, 1, *[2, 3, 4] * 4]) for _ in range(rng.randint(0, 4))]
        array = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
        key, ours = random_key(rng, shape)
        picked, name = np.asarray(array[key]), rng.choice(["set", *UFUNCS])
        spread = [rng.choice([1, size, size]) for size in picked.shape[rng.choice([0, 0, 1]) :]]
        values = np.random.default_rng(0).integers(-50, 50, spread).astype(np.int32)
        expected = array.copy()
        flat = np.arange(array.size).reshape(shape)[key].ravel()
        each = np.broadcast_to(values, picked.shape).ravel()
        if name == "set":
            expected.reshape(-1)[flat] = each
        else:
            UFUNCS[name].at(expected.reshape(-1), flat, each)
        tensor = gd.asarray(array)
        got = computed((tensor[ours], getattr(tensor.at[ours], name)(values)), on)
        assert_same(got[0], picked, f"{shape} at {key}")
        assert_same(got[1], expected, f"{name} in {shape} at {key}")


def test_sequences_of_every_kind_are_index_arrays():
    got = computed([x[[]], x[:, range(2)], x[0, (2, 0)], x[[n[0], n[1]]], x.at[1, [0]].get()])
    assert [each.tolist() for each in got] == [
        [],
        [[0, 1], [3, 4]],
        [2, 0],
        [[3, 4, 5], [0, 1, 2]],
        [3],
    ]


def test_a_host_index_is_read_when_the_expression_is_built():
    at = np.array([0, 1])
    picked = x[0, at]
    at[:] = 99
    assert computed(picked).tolist() == [0, 1]


def test_take_and_take_along_axis():
    array = np.arange(24).reshape(2, 3, 4)
    for axis in (None, 0, 1, -1):
        for at in (-1, [1, 0, 1], [[0], [-2]], np.zeros((0, 2), int)):
            for given in (at, gd.asarray(at)):
                assert_same(computed(gd.take(array, given, axis=axis)), np.take(array, at, axis))
    for shape in [(2, 3, 4), (1, 3, 4), (2, 1, 1), (2, 0, 4)]:
        for axis, other in [(-1, (2, shape[1], 5)), (-1, (2, 1, 2)), (0, (3, 1, 4)), (None, (3,))]:
            source = array[tuple(map(slice, shape))]
            if source.size or axis is not None:
                length = source.size if axis is None else shape[axis]
                at = np.random.default_rng(0).integers(-length, length, other)
                got = gd.take_along_axis(source, gd.asarray(at), axis=axis)
                assert_same(computed(got), np.take_along_axis(source, at, axis))


@pytest.mark.parametrize("key", [np.s_[:2], [0, 1]], ids=["slice", "array"])
def test_values_are_cast_and_broadcast_as_in_numpy(key):
    def check(dtype, name, values, expected):
        got = getattr(gd.asarray([1, 1, 1], dtype).at[key], name)(values)
        assert_same(computed(got), np.array([*expected, 1], dtype), name)

    check(gd.int8, "set", 2.9, [2, 2])
    check(gd.int8, "set", [[[-3, 4]]], [-3, 4])
    check(gd.uint8, "set", gd.asarray([257, -1]), [1, 255])
    check(gd.uint64, "set", 2**64 - 1, [2**64 - 1] * 2)
    check(gd.bool, "set", [0, 5], [False, True])
    check(gd.int8, "min", np.int64([300, -5]), [1, -5])
    check(gd.uint8, "add", [-1, 255], [0, 0])
    check(gd.uint64, "add", [1, 2], [2, 3])
    check(gd.uint64, "add", gd.asarray([-1, 2**62 + 1]), [0, 2**62 + 2])
    check(gd.float16, "multiply", 0.1, [0.1, 0.1])
    check(gd.float32, "add", np.float64([2**-24 + 2**-60, 2**-24 + 2**-50]), [1, 1 + 2**-23])


def test_integers_and_lists_bring_no_float64_into_an_update():
    def f(v, at):
        return v.at[at].add(at), v.at[:2].multiply([0.1, 0.2]), v.at[at].set(0.1)

    plan = value(gd.explain(f, x[0], n.astype(gd.int64), on="cpu"))
    assert "float32" in str(plan)
    assert "float64" not in str(plan)


def test_half_floats_add_up_in_float32():
    ones = np.ones(5000, np.float16)
    assert computed(gd.asarray(ones[:1]).at[np.zeros(5000, int)].add(ones))[0] == 5000
    assert_same(computed(gd.bincount(ones > 0, ones, length=2)), np.float16([0, 5000]))


def test_bincount():
    assert_same(computed(gd.bincount([3, 0, 3], length=5)), np.int64([1, 0, 0, 2, 0]))
    assert_same(computed(gd.bincount(n, np.int8([100, -1, 100]), length=2)), np.int64([-1, 200]))
    assert_same(computed(gd.bincount(n, x[1], length=2)), np.float32([4, 8]))
    assert_same(computed(gd.bincount([], length=2)), np.int64([0, 0]))
    assert_same(computed(gd.bincount(n[:0], length=0)), np.int64([]))


REFUSED = [
    (lambda: x[:, [0, 3, 4]], InvalidArgument, "index 3 is out of range for axis 1 of length 3"),
    (lambda: x[None, [-3]], InvalidArgument, "index -3 is out of range for axis 0 of length 2"),
    (lambda: x[np.uint64([2**64 - 1])], InvalidArgument, f"index {2**64 - 1} is out"),
    (lambda: x[2**70], InvalidArgument, f"index {2**70} is out"),
    (lambda: x[:0][[0]], InvalidArgument, "index 0 is out of range for axis 0 of length 0"),
    (lambda: x[[0, 1], n], InvalidShape, "(2,) and (3,) do not broadcast"),
    (lambda: x[x > 0], InvalidArgument, "gd.compress"),
    (lambda: x[[True, False]], InvalidArgument, "gd.compress"),
    (lambda: x.at[x > 0].set(0), InvalidArgument, "gd.where"),
    (lambda: x[x], InvalidArgument, "float32"),
    (lambda: x[[0.0]], InvalidArgument, "float64"),
    (lambda: x[1.0], InvalidArgument, "float"),
    (lambda: x["a"], InvalidArgument, "str"),
    (lambda: x[[[0], [0, 1]]], InvalidShape, "ragged"),
    (lambda: x[n[0] :], InvalidArgument, "gd.dynamic_slice"),
    (lambda: x.at[2], InvalidArgument, "index 2 is out of range"),
    (lambda: x.at[0].set(x), InvalidShape, "(2, 3) do not broadcast to (3,)"),
    (lambda: x.at[n].add([1, 2]), InvalidShape, "(2,) do not broadcast to (3, 3)"),
    (lambda: x.at[0].set("a"), InvalidArgument, "strings"),
    (lambda: n.at[0].set(256), InvalidArgument, "256"),
    (lambda: n.at[0].add(-1), InvalidArgument, "-1 does not fit uint8"),
    (lambda: n.at[0].add(0.5), InvalidArgument, "float64 of a tensor of uint8"),
    (lambda: (n > 0).at[n].add(1), InvalidArgument, "int64 of a tensor of bool"),
    (lambda: gd.take(x, [6]), InvalidArgument, "index 6 is out of range for axis 0 of length 6"),
    (lambda: gd.take(x, n, axis=2), InvalidShape, "axis 2"),
    (lambda: gd.take(x, slice(1)), InvalidArgument, "slice"),
    (lambda: gd.take_along_axis(x, n), InvalidShape, "(3,) must have the rank of (2, 3)"),
    (lambda: gd.take_along_axis(x, n[:, None]), InvalidShape, "every axis but 1"),
    (lambda: gd.take_along_axis(x, [[3]]), InvalidArgument, "index 3 is out of range for axis 1"),
    (lambda: gd.bincount([0, -1], length=3), InvalidArgument, "index -1 is out of range"),
    (lambda: gd.bincount([3], length=3), InvalidArgument, "index 3 is out of range"),
    (lambda: gd.bincount(x[0], length=3), InvalidArgument, "float32"),
    (lambda: gd.bincount(n[None], length=3), InvalidShape, "(1, 3)"),
    (lambda: gd.bincount(n, x, length=3), InvalidShape, "(2, 3)"),
    (lambda: gd.bincount(n, length=-1), InvalidShape, "negative"),
]


@pytest.mark.parametrize(("build", "kind", "words"), REFUSED)
def test_a_bad_index_fails_on_the_line_that_builds_it(build, kind, words):
    with pytest.raises(kind) as caught:
        build()
    assert words in caught.value.message
    assert caught.value.where == f"{__file__}:{build.__code__.co_firstlineno}"
