"""The programs whose shapes depend on data."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.runtime.connection import Connection
from gpudsl.testing.conformance.definitions import DTYPES, assert_same, special_values
from gpudsl.testing.conformance.subject import value

BLOCK = np.random.default_rng(0).integers(-3, 4, (4, 5, 3)).astype(np.int16)
plain = pytest.mark.parametrize("on", ["cpu", "llvm"])


def result(program, on):
    return value(gd.run(program.flat_map(gd.download), on))


def assert_unique(found, x):
    """By the definition, since NumPy leaves the order of its `unique_*` functions open."""
    flat = x.ravel().astype(np.float32) if x.dtype == gd.bfloat16 else x.ravel()
    _, firsts, inverse, counts = np.unique(flat, True, True, True, equal_nan=False)
    assert_same(found.values, x.ravel()[firsts])
    assert_same(found.indices, firsts)
    assert_same(found.inverse_indices, inverse.reshape(x.shape))
    assert_same(found.counts, counts)


def test_selection_from_a_long_vector(interpreter):
    x = np.random.default_rng(1).normal(size=5001).astype(np.float32)
    x[:70] = x[-300:] = -1
    assert_same(result(gd.compress(gd.asarray(x) > 0.5, x), interpreter), x[x > 0.5])
    assert_same(result(gd.compress(gd.asarray(x) > 99, x), interpreter), x[:0])


def test_nonzero_and_unique(interpreter):
    x = np.random.default_rng(2).choice([-0.0, 0, 1.5, -2, np.inf, np.nan], (9, 15)).astype("f4")
    positions, found = result(gd.sequence([gd.nonzero(x), gd.unique_all(x)]), interpreter)
    assert_same(np.array(positions), np.array(np.nonzero(x)))
    assert_unique(found, x)


@plain
def test_masks_of_the_leading_axes_and_of_any_one(on):
    masks = [BLOCK > 0, BLOCK[..., 0] > 0, BLOCK[:, 0, 0] > 0, BLOCK < 9, BLOCK[..., 0] > 9]
    for mask in [*masks, np.True_, np.False_]:
        assert_same(result(gd.compress(mask, BLOCK), on), BLOCK[mask])
    for mask, axis in [([0, 2, 0, 1, 1], 1), ([False, True], -1), ([1, 0, 0, 1, 0, 0], 0), ([], 1)]:
        assert_same(result(gd.compress(mask, BLOCK, axis), on), np.compress(mask, BLOCK, axis))
    for empty in BLOCK[:0], BLOCK[..., :0]:
        mask = np.ones(empty.shape[:2], bool)
        assert_same(result(gd.compress(mask, empty), on), empty[mask])
        assert_same(np.array(result(gd.nonzero(empty), on)), np.array(np.nonzero(empty)))
    assert_same(np.array(result(gd.nonzero(BLOCK), on)), np.array(np.nonzero(BLOCK)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(dtype):
    x = np.random.default_rng(3).permutation(np.tile(special_values(dtype), 2))
    assert_unique(result(gd.unique_all(x), "cpu"), x)
    assert_same(result(gd.compress(np.arange(len(x)) % 3 == 0, x), "cpu"), x[::3])


@plain
@pytest.mark.parametrize("x", [BLOCK, BLOCK[:0], BLOCK[0, 0, 0]], ids=["block", "empty", "lone"])
def test_the_unique_functions_agree(on, x):
    functions = gd.unique_all, gd.unique_values, gd.unique_counts, gd.unique_inverse
    found, values, counted, inverted = result(gd.traverse(lambda f: f(x), functions), on)
    assert_unique(found, np.asarray(x))
    assert_same(values, found.values)
    assert (counted._fields, inverted._fields) == (
        ("values", "counts"),
        ("values", "inverse_indices"),
    )
    for part in counted, inverted:
        for name in part._fields:
            assert_same(getattr(part, name), getattr(found, name))


@pytest.mark.parametrize("select", [lambda y: gd.compress(y > 1, y), gd.nonzero, gd.unique_all])
def test_inputs_are_computed_once_and_only_the_count_is_read(select, monkeypatch):
    graphs, shapes = [], []
    launch, receive = Connection._launch, Connection._receive
    monkeypatch.setattr(
        Connection,
        "_launch",
        lambda self, *args: graphs.append(args[0].graph) or launch(self, *args),
    )
    monkeypatch.setattr(
        Connection, "_receive", lambda self, *args: shapes.append(args[-1]) or receive(self, *args)
    )
    value(gd.run(select(gd.exp(gd.asarray(BLOCK))), "cpu"))
    assert [str(graph).count("'exp'") for graph in graphs] == [1, 0]
    assert shapes == [(1,)]


REFUSED = [
    (
        lambda: gd.compress([True, False, True], BLOCK),
        gd.InvalidShape,
        "(3,) fits neither (4, 5, 3)",
    ),
    (lambda: gd.compress(BLOCK > 0, BLOCK, axis=0), gd.InvalidShape, "(4, 5, 3)"),
    (lambda: gd.compress([True], BLOCK, axis=3), gd.InvalidShape, "axis 3"),
    (
        lambda: gd.compress([0, 0, 0, 1], BLOCK, axis=2),
        gd.InvalidArgument,
        "index 3 is out of range",
    ),
    (lambda: gd.compress([1], BLOCK[:0], axis=0), gd.InvalidArgument, "length 0"),
    (lambda: gd.nonzero(1), gd.InvalidShape, "shape ()"),
    (lambda: gd.unique_values(["a"]), gd.InvalidArgument, "strings"),
    (lambda: gd.unique_counts([[1], [2, 3]]), gd.InvalidShape, "ragged"),
    (lambda: gd.unique_inverse(gd.pure(BLOCK)), gd.InvalidArgument, "yield from"),
    (lambda: gd.unique_all(gd.take(BLOCK, gd.asarray([60]))), gd.InvalidArgument, "index 60"),
]


@pytest.mark.parametrize(("build", "kind", "words"), REFUSED)
def test_bad_input_gives_a_program_that_fails(build, kind, words):
    error = gd.run(build(), "cpu").failure()
    assert (type(error), error.where) == (kind, f"{__file__}:{build.__code__.co_firstlineno}")
    assert words in error.message
