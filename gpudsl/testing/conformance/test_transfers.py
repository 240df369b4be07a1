"""Uploads and downloads of every dtype and layout."""

import array
import dataclasses
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import DTYPES, assert_same, special_values
from gpudsl.testing.conformance.subject import refused, value

BASE = np.arange(24, dtype=np.float32).reshape(4, 6)


class HasArray:
    def __array__(self, dtype=None, copy=None):
        return BASE


class HasDLPack:
    def __dlpack__(self, **options):
        return BASE.T.__dlpack__(**options)

    def __dlpack_device__(self):
        return BASE.__dlpack_device__()


def unaligned(_):
    made = np.frombuffer(b"x" + BASE.tobytes(), np.float32, offset=1).reshape(BASE.shape)
    assert not made.flags.aligned
    return made, BASE


def mapped(folder):
    np.save(folder / "x.npy", BASE)
    return np.load(folder / "x.npy", mmap_mode="r"), BASE


HOST_DATA = {
    "Fortran order": lambda _: (np.asfortranarray(BASE), BASE),
    "negative strides": lambda _: (BASE[::-1, ::-2], BASE[::-1, ::-2]),
    "zero strides": lambda _: (np.broadcast_to(BASE[0], (3, 6)), BASE[[0, 0, 0]]),
    "big-endian": lambda _: (BASE.astype(">f4"), BASE),
    "big-endian and transposed": lambda _: (BASE.astype(">i2").T, BASE.T.astype(np.int16)),
    "read-only": lambda _: (np.frombuffer(BASE.tobytes(), np.float32), BASE.ravel()),
    "unaligned": unaligned,
    "memory-mapped": mapped,
    "a field of records": lambda _: (np.array([(1, 2.5)] * 3, "u1,f8")["f1"], [2.5] * 3),
    "long long": lambda _: (np.array([1, 2], np.longlong), np.int64([1, 2])),
    "nested lists": lambda _: ([[1, 2], [3, 4.5]], [[1, 2], [3, 4.5]]),
    "a list of tuples": lambda _: ([(1, 2), (3, 4)], [[1, 2], [3, 4]]),
    "a list of bools": lambda _: ([True, False], [True, False]),
    "an empty list": lambda _: ([], np.zeros(0)),
    "a Python float": lambda _: (2.5, 2.5),
    "a NumPy scalar": lambda _: (np.uint8(7), np.uint8(7)),
    "rank 0": lambda _: (np.array(7, ">u2"), np.uint16(7)),
    "__array__": lambda _: (HasArray(), BASE),
    "DLPack": lambda _: (HasDLPack(), BASE.T),
    "a buffer": lambda _: (array.array("h", [1, 2]), np.int16([1, 2])),
}


@pytest.mark.parametrize("name", HOST_DATA)
def test_host_data_as_people_have_it(subject, name, tmp_path):
    data, expected = HOST_DATA[name](tmp_path)
    expected, dtype = np.asarray(expected), None
    if expected.dtype == np.float64 and not subject.has_float64:
        with refused():
            round_trip(data, subject.target)
        with refused():
            subject(lambda x: gd.maximum(x, x), data)
        expected, dtype = expected.astype(np.float32), gd.float32
    else:
        assert_same(subject(lambda x: gd.maximum(x, x), data), expected)
    for copy in (True, False):
        program = gd.upload(data, dtype=dtype, copy=copy).map(lambda x: (x, gd.maximum(x, x)))
        for got in value(gd.run(program.flat_map(gd.download), subject.target)):
            assert_same(got, expected)


def round_trip(data, on, **options):
    return value(gd.run(gd.upload(data, **options).flat_map(gd.download), on))


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_dtypes_comes_back_whole(subject, dtype):
    x = special_values(dtype)
    assert_same(round_trip(x, subject.target), x)
    subject.assert_follows(np.array([subject(lambda x: x, scalar) for scalar in x]), np.array, x)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_an_integer_past_64_bits_can_be_a_float(subject, dtype):
    assert_same(round_trip([10**30], subject.target, dtype=dtype), dtype([1e30]))


def test_dtype_and_shape(interpreter):
    assert_same(
        round_trip(range(6), interpreter, dtype=gd.uint8, shape=(2, -1)),
        np.uint8([[0, 1, 2], [3, 4, 5]]),
    )
    assert_same(round_trip([2**64 - 1, 1], interpreter, dtype=gd.uint64), np.uint64([2**64 - 1, 1]))
    assert_same(round_trip([np.nan, 1e9, -1.9], interpreter, dtype="int8"), np.int8([0, 127, -1]))
    assert_same(round_trip(BASE.T, interpreter, shape=24), BASE.T.ravel())
    assert_same(round_trip(True, interpreter), True)
    assert_same(round_trip(3, interpreter), 3)


PACKED = [
    ("PREFER_F32", np.float64([1 / 3, 1e300]), [float(np.float32(1 / 3)), np.inf], 4),
    ("PREFER_F16", np.float64([2049, 2051, 2049.0000001]), [2048, 2052, 2050], 2),
    ("PREFER_F16", np.float32([0.1, -0.0]), [0.0999755859375, -0.0], 2),
    ("PREFER_F32", np.float16([0.5]), [0.5], 2),
    ("PREFER_I32", np.int64([2**32 + 5, -1]), [5, -1], 4),
    ("PREFER_I16", np.int32([40000]), [40000 - 65536], 2),
    ("PREFER_I8", np.uint32([456, 200]), [200, 200], 1),
    ("PREFER_I32", np.int8([-3]), [-3], 1),
    ("EXACT", np.float64([1 / 3]), [1 / 3], 8),
]


@pytest.mark.parametrize(("mode", "data", "expected", "itemsize"), PACKED)
def test_packing_narrows_storage_and_not_the_dtype(subject, mode, data, expected, itemsize):
    session = gd.run(gd.open_session(subject.target)).unwrap()
    program = gd.upload(data, pack=gd.PackMode[mode]).flat_map(gd.compute)
    in_float32 = data.dtype == np.float64 and not subject.has_float64
    if in_float32 and itemsize == 8:
        with refused():
            value(gd.run(program, session))
        return
    x = value(gd.run(program, session))
    assert x.dtype == data.dtype
    assert session.live_bytes == data.size * itemsize
    expected = np.array(expected, data.dtype)
    assert_same(gd.run(gd.download(x), session).unwrap(), expected)
    tripled = (expected.astype(np.float32) * 3).astype(data.dtype) if in_float32 else expected * 3
    assert_same(gd.run(gd.download(x * 3), session).unwrap(), tripled)
    assert_same(gd.jit(lambda x: x * 3, on=session)(x).unwrap(), tripled)


def test_a_program_is_unmoved_by_reruns_and_by_its_source_changing(interpreter):
    source = np.arange(100_000, dtype=np.float32)
    constant, call = gd.asarray(source), gd.jit(gd.negative).program(source)
    program = gd.sequence([gd.upload(source), gd.pure(constant), call]).flat_map(gd.download)
    source[:] = -1
    for _ in range(2):
        results = gd.run(program, interpreter).unwrap()
        for got, sign in zip(results, [1, 1, -1], strict=True):
            assert_same(got, sign * np.arange(100_000, dtype=np.float32))
            got[:] = 7  # The caller owns it.


def test_lending_makes_no_copy(interpreter):
    source = np.zeros(3, np.float32)
    program = gd.upload(source, copy=False).flat_map(gd.download)
    source[0] = 1
    got = gd.run(program, interpreter).unwrap()
    assert got[0] == 1
    assert not np.shares_memory(got, source)


def test_results_share_no_memory(interpreter):
    x = np.arange(50_000, dtype=np.float32)
    results = gd.jit(lambda x: (x, x, x + 1, x + 1, x.reshape(2, -1)), on=interpreter)(x).unwrap()
    for at, result in enumerate(results):
        assert result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in [x, *results[:at]])


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: object
    name: str = "dense"


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


def test_subclasses_of_dict_keep_their_class_and_attributes(interpreter):
    def trees(x):
        return Named("n", x=x + 1), defaultdict(list, x=x + 1)

    named, lists = gd.jit(trees, on=interpreter)(np.array(1)).unwrap()
    assert (type(named), named.name, named) == (Named, "n", {"x": 2})
    assert (lists["x"], lists["new"]) == (2, [])


def test_trees_keep_their_form(interpreter):
    def tree(x):
        return {
            "pair": Pair(x, [x + 1, None]),
            "layers": (Layer(x * 2),),
            "more": OrderedDict(n=3, x=x),
        }

    x = np.array(2, np.float32)
    program = gd.upload(x).map(tree)
    assert gd.run(program.flat_map(gd.download), interpreter).unwrap() == tree(x)
    assert gd.run(program.flat_map(gd.compute).flat_map(gd.download), interpreter).unwrap() == tree(
        x
    )
    result = gd.jit(lambda t: tree(t["layers"][0].weights), on=interpreter)(tree(x)).unwrap()
    assert result == tree(x * 2)
    assert (type(result["pair"]), type(result["more"])) == (Pair, OrderedDict)


def test_no_two_arrays_on_the_host_share_memory(interpreter):
    def twice(x):
        y = x + 1
        shared = {"y": [y]}
        return x, x, x.reshape(-1), y, y, y.reshape(-1), x + 1, shared, shared

    f = gd.jit(twice, interpreter)
    program = gd.upload(BASE, copy=False).map(twice).flat_map(gd.download)
    for result in (f(BASE), f(BASE), gd.run(program, interpreter)):
        *arrays, first, second = value(result)
        arrays += [*first["y"], *second["y"]]
        for number, each in enumerate(arrays):
            each += number
        for number, each in enumerate(arrays):
            assert_same(each.ravel(), np.arange(24, dtype=np.float32) + (number > 2) + number)
