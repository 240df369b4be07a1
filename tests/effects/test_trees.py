"""`gd.tree`, and `upload` of a tree."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing import Recording

W, B = np.ones((2, 3), np.float32), np.arange(3)


@dataclass(frozen=True)
class Layer:
    w: object
    b: object = None
    heads: int = 2


class Pair(NamedTuple):
    x: object
    y: object


def uploaded(data, on="cpu", **options):
    return gd.run(gd.upload(data, **options), on).unwrap()


def test_a_tree_uploads_as_the_same_tree_and_a_shared_array_once():
    data = {
        "layers": [Layer(W, B), Layer(W)],
        "same shapes": (B, B + 1),
        "numbers": [1.0, 2.0],
        "scalar": np.float32(2),
        "kept": ("name", 0.5, ["a", "b"]),
    }
    found = uploaded(data, on := Recording("cpu"))
    first, second = found["layers"]
    assert (second.w is first.w, second.b, second.heads) == (True, None, 2)
    assert [x.shape for x in (*found["same shapes"], found["numbers"], found["scalar"])] == [
        (3,),
        (3,),
        (2,),
        (),
    ]
    assert found["kept"] == data["kept"]
    assert on.count("upload") == 5
    back = gd.run(gd.download(found)).unwrap()
    assert back["layers"][0].b.tolist() == [0, 1, 2]


def test_a_list_or_tuple_that_is_one_array_stays_so():
    for data in ([B, B], (B, B), Pair(B, B), [[1, 2, 3], (4, 5, 6)]):
        assert uploaded(data).shape == (2, 3)
    assert [x.shape for x in uploaded(Pair(W, B))] == [(2, 3), (3,)]
    assert uploaded([{"w": W}])[0]["w"].shape == (2, 3)
    assert uploaded({}) == {}


def test_options_apply_to_each_array_and_the_data_is_read_at_once():
    data = {"w": W.copy(), "b": B}
    program, on = gd.upload(data, pack=gd.PackMode.PREFER_F16), Recording("cpu")
    data["w"][:] = 5
    assert gd.run(program.flat_map(gd.download), on).unwrap()["w"].max() == 1
    assert [x.nbytes for x in on.effects if x.kind == "upload"] == [W.nbytes // 2, B.nbytes]
    assert uploaded(data, dtype=gd.int8)["w"].dtype == gd.int8


def test_a_bad_leaf_is_named_by_its_path_and_a_failed_upload_frees_the_rest():
    error = gd.run(gd.upload({"a": [Layer(np.zeros(2, "U1"))]})).failure()
    assert error.message.startswith("upload: at ['a'][0].w: ")
    assert "tree" in gd.run(gd.upload({"w": W}, shape=(6,))).failure().message
    assert gd.testing.fault_sweep(gd.upload({"w": W, "b": B}), "cpu")


def test_map_matches_dicts_by_key_and_skips_none():
    one = {"a": Layer(1, None, 2), "b": [3, Pair(4, 5)], "c": defaultdict(int, k=6)}
    other = dict(reversed(gd.tree.map(lambda n: 10 * n, one).items()))
    total = gd.tree.map(lambda a, b: a + b, one, other)
    assert total == {"a": Layer(11, None, 22), "b": [33, Pair(44, 55)], "c": {"k": 66}}
    assert (list(total), total["c"]["missing"]) == (["a", "b", "c"], 0)
    assert gd.tree.leaves(one) == [1, 2, 3, 4, 5, 6]
    assert (gd.tree.leaves(None), gd.tree.leaves(W)[0] is W) == ([], True)


def test_depth_is_no_limit():
    deep = 1
    for _ in range(5000):
        deep = [deep]
    assert gd.tree.leaves(gd.tree.map(lambda a, b: a + b, deep, deep)) == [2]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a": [1]}, "at ['a'], one tree has a list of 2 and another a list of 1"),
        ({"a": (1, None)}, "another a tuple of 2"),
        ({"b": 1}, "at the root, one tree has a dict with 'a' and another a dict with 'b'"),
        ({"a": [1, 2]}, "at ['a'][1], one tree has None"),
        ({"a": 1}, "a leaf of type int"),
    ],
)
def test_trees_that_differ_are_refused_before_any_call(other, words):
    with pytest.raises(gd.InvalidArgument) as raised:
        gd.tree.map(pytest.fail, {"a": [1, None]}, other)
    assert words in raised.value.message
