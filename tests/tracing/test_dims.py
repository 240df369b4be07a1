"""`Dim` is a checked value, and a `Spec` holds it."""

import itertools
import pickle

import numpy as np
import pytest

import gpudsl as gd


def test_a_dim_is_its_name_and_its_set_of_lengths():
    dim = gd.Dim("n", np.array([3, 1, 2, 3]))
    assert (dim.name, dim.lengths, repr(dim)) == ("n", (1, 2, 3), "Dim('n', range(1, 4))")
    assert dim == pickle.loads(pickle.dumps(dim)) != gd.Dim("m", [1, 2, 3])
    specs = {gd.Spec([x, 2], gd.int8) for x in (dim, gd.Dim("n", range(1, 4)))}
    assert [spec.shape for spec in specs] == [(dim, 2)]


@pytest.mark.parametrize(
    ("name", "lengths", "kind", "why"),
    [
        ("", [1], gd.InvalidArgument, "identifier"),
        (3, [1], gd.InvalidArgument, "identifier"),
        ("n", [], gd.InvalidArgument, "1 to 1,024 lengths, not none"),
        ("n", itertools.count(), gd.InvalidArgument, "1 to 1,024 lengths, not more"),
        ("n", 8, gd.InvalidArgument, "a list or a range of lengths, not 8"),
        ("n", [1.0], gd.InvalidArgument, "must be an integer"),
        ("n", [True], gd.InvalidArgument, "must be an integer"),
        ("n", [2, -1], gd.InvalidShape, "negative length -1"),
    ],
)
def test_what_is_not_a_dim(name, lengths, kind, why):
    with pytest.raises(kind, match=why):
        gd.Dim(name, lengths)


def test_a_spec_is_checked_at_its_largest():
    with pytest.raises(gd.InvalidShape):
        gd.Spec((gd.Dim("n", [1, 2**62]), 4), gd.float32)
