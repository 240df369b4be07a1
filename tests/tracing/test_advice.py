"""Common mistakes in a loop's body: the advice that each gets, and that the advice works there."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import value

TABLE, ROWS = np.int64([5, 6, 7]), [gd.asarray(5), gd.asarray(6), gd.asarray(7)]


def total(term):
    return gd.fori_loop(0, 3, lambda i, s: s + term(i), 0)


def write(i):
    TABLE.copy()[i] = 1


@pytest.mark.parametrize(
    ("mistake", "advice", "mended", "expected"),
    [
        (lambda i: TABLE[i], "gd.asarray(table)[i]", lambda i: gd.asarray(TABLE)[i], 18),
        (lambda i: TABLE[None][0, i], "gd.asarray(table)[i]", lambda i: gd.asarray(TABLE)[i], 18),
        (lambda i: [5, 6, 7][i], "gd.asarray(table)[i]", lambda i: gd.asarray([5, 6, 7])[i], 18),
        (lambda i: np.take(TABLE, i), "gd.take(table, i)", lambda i: gd.take(TABLE, i), 18),
        (lambda i: np.array([i, i]), "gd.stack([x, y])", lambda i: gd.stack([i, i]).sum(), 6),
        (lambda i: ROWS[i], "gd.stack(tensors)[i]", lambda i: gd.stack(ROWS)[i], 18),
        (
            lambda i: TABLE[i : i + 1],
            "gd.dynamic_slice(table, i, n)",
            lambda i: gd.dynamic_slice(TABLE, i, 1)[0],
            18,
        ),
        (
            lambda i: gd.arange(5)[i : i + 3].sum(),
            "gd.dynamic_slice(x, start, n, axis)",
            lambda i: gd.dynamic_slice(gd.arange(5), i, 3, 0).sum(),
            18,
        ),
        (
            lambda i: gd.arange(5).at[i : i + 2].set([0, 0]).sum(),
            "gd.dynamic_update_slice(x, update, start, axis)",
            lambda i: gd.dynamic_update_slice(gd.arange(5), [0, 0], i, 0).sum(),
            21,
        ),
        (write, ".at[i].set(value)", lambda i: gd.asarray(TABLE).at[i].set(1)[0], 11),
        (
            lambda i: sum(range(i)),
            "a nested loop, `gd.fori_loop(0, i, body, init)`",
            lambda i: gd.fori_loop(0, i, lambda j, s: s + j, 0),
            1,
        ),
        (lambda i: int(i / 2), "x.astype(gd.int64)", lambda i: (i / 2).astype(gd.int64), 1),
        (math.exp2, "gd's functions", lambda i: gd.pow(2, i.astype(gd.float32)), 7),
        (lambda i: 1 if i > 0 else 0, "gd.cond", lambda i: gd.cond(i > 0, lambda: 1, lambda: 0), 2),
        (lambda i: max(i, 1), "gd.maximum", lambda i: gd.maximum(i, 1), 4),
        (lambda i: i.item(), "the tensor itself", lambda i: i, 3),
    ],
)
def test_the_advice_works_in_a_body(mistake, advice, mended, expected):
    with pytest.raises(gd.InvalidArgument) as caught:
        total(mistake)
    assert advice in caught.value.message
    assert "download" not in caught.value.message
    assert value(gd.run(gd.download(total(mended)), "cpu")) == expected


def test_a_table_indexed_by_a_lazy_tensor_gets_the_same_advice():
    with pytest.raises(gd.InvalidArgument, match=r"gd.asarray\(table\)\[i\]"):
        TABLE[gd.arange(2)]
    with pytest.raises(gd.InvalidArgument, match="download"):
        np.asarray(gd.arange(2))


@pytest.mark.parametrize(
    ("kernel", "advice"),
    [
        (lambda x: np.zeros(6)[0], "a list of a fixed size, as in `[0.0] * 6`"),
        (lambda x: np.empty(6)[0], "[0.0] * 6"),
        (lambda x: gd.zeros(6)[0], "[0.0] * 6"),
        (lambda x: np.ones(6)[0], "[1.0] * 6"),
        (lambda x: np.full(6, x)[0], "[x] * 6"),
        (lambda x: np.array([x, x])[0], "[a, b, c]"),
        (lambda x: np.eye(3)[0, 0], "[0.0] * 9"),
        (lambda x: np.arange(6)[0], "`range`"),
        (lambda x: np.sum((x, x)), "the built-in `sum`"),
    ],
)
def test_an_array_in_a_kernel_is_pointed_to_a_list(kernel, advice):
    with pytest.raises(gd.InvalidArgument) as caught:
        gd.map(kernel, TABLE)
    assert advice in caught.value.message
