import numpy as np
import pytest

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape

x = gd.asarray(np.zeros((2, 3), np.float32))
n = gd.asarray(np.zeros(3, np.uint8))

EXPRESSIONS = [
    (lambda: x + x.T, InvalidShape, "add: shapes (2, 3) and (3, 2)"),
    (lambda: gd.where(x > 0, x, n[:2]), InvalidShape, "(2,)"),
    (lambda: x @ x, InvalidShape, "(2, 3) @ (2, 3)"),
    (lambda: x @ 2, InvalidShape, "no axes"),
    (lambda: x.reshape(2, 1, 3) @ np.zeros((3, 3, 1)), InvalidShape, "batch axes"),
    (lambda: gd.dot(x, x[None]), InvalidShape, "dot: inner sizes differ"),
    (lambda: x.reshape(4, -1), InvalidShape, "(4, -1)"),
    (lambda: x.reshape(-1, -1), InvalidShape, "(-1, -1)"),
    (lambda: x.reshape(-2, -3), InvalidShape, "(-2, -3)"),
    (lambda: x[:0].reshape(0, -1), InvalidShape, "(0, -1)"),
    (lambda: x.reshape(2.0, 3), InvalidArgument, "2.0"),
    (lambda: x.sum(2), InvalidShape, "axis 2 is out of range for rank 2"),
    (lambda: x.sum((0, -2)), InvalidShape, "twice"),
    (lambda: x.argmax("rows"), InvalidArgument, "'rows'"),
    (lambda: x[:0].argmin(), InvalidShape, "empty"),
    (lambda: x.transpose(0), InvalidShape, "do not cover"),
    (lambda: n.mT, InvalidShape, "(3,)"),
    (lambda: x.squeeze(0), InvalidShape, "length 1"),
    (lambda: gd.broadcast_to(x, (3,)), InvalidShape, "(2, 3)"),
    (lambda: gd.broadcast_to(x[0], (-1, 3)), InvalidShape, "negative"),
    (lambda: gd.broadcast_to(x, (2**40, 2**40, 2, 3)), InvalidShape, "overflows"),
    (lambda: x[:0].reshape(0, 2**62, 2**62), InvalidShape, "overflows"),
    (lambda: gd.Spec((2**62,), gd.float32), InvalidShape, "overflows"),
    (lambda: x[(None,) * 70], InvalidShape, "rank 72"),
    (lambda: x[0, 3], InvalidArgument, "index 3 is out of range for axis 1 of length 3"),
    (lambda: x[0, 0, 0], InvalidShape, "too many"),
    (lambda: x[..., ...], InvalidArgument, "only one"),
    (lambda: x[::0], InvalidArgument, "zero"),
    (lambda: x[1.5:], InvalidArgument, "1.5"),
    (lambda: x[True], InvalidArgument, "bool"),
    (lambda: len(x[0, 0]), InvalidShape, "rank 0"),
    (lambda: (x * 1j).astype(float), InvalidArgument, "imaginary part"),
    (lambda: x.astype("real"), InvalidArgument, "'real' is not a dtype"),
    (lambda: x.astype(None), InvalidArgument, "None"),
    (lambda: x & x, InvalidArgument, "float32"),
    (lambda: -(x > 0), InvalidArgument, "bool"),
    (lambda: n + 300, InvalidArgument, "300 does not fit uint8"),
    (lambda: x + 10**5000, InvalidArgument, "does not fit"),
    (lambda: n.astype(int) ** -1, InvalidArgument, "negative power"),
    (lambda: x + "1", InvalidArgument, "strings"),
    (lambda: x * 1j < 0, InvalidArgument, "complex"),
    (lambda: x + gd.pure(x), InvalidArgument, "yield from"),
    (lambda: bool(x), InvalidArgument, "gd.where"),
    (lambda: float(x), InvalidArgument, "gd.download"),
    (lambda: int(x), InvalidArgument, "gd.download"),
    (lambda: np.asarray(x), InvalidArgument, "gd.download"),
    (lambda: np.linalg.cond(x), InvalidArgument, "NumPy's linalg.cond"),
    (lambda: x.__setitem__(0, 1), InvalidArgument, "immutable"),
    (lambda: gd.Tensor([1]), InvalidArgument, "gd.upload"),
    (lambda: gd.zeros((2, -1)), InvalidShape, "zeros: shape (2, -1)"),
    (lambda: gd.dynamic_slice(x, 2, 2, 1), InvalidArgument, "a slice of 2 from 2 is out of range"),
    (lambda: gd.dynamic_slice(x, np.int8(-1), 1), InvalidArgument, "from -1 is out of range"),
    (lambda: gd.dynamic_slice(x, n[0], 3), InvalidShape, "longer than axis 0 of length 2"),
    (lambda: gd.dynamic_slice(x, n[0], -1), InvalidShape, "negative length"),
    (lambda: gd.dynamic_slice(x, 0, n[0]), InvalidArgument, "Python int, not a tensor"),
    (lambda: gd.dynamic_slice(x, n, 1), InvalidShape, "start must have shape (), not (3,)"),
    (lambda: gd.dynamic_slice(x, x[0, 0], 1), InvalidArgument, "start must be an integer, not f"),
    (lambda: gd.dynamic_slice(x, n[0] > 0, 1), InvalidArgument, "integer, not bool"),
    (lambda: gd.dynamic_slice(x, True, 1), InvalidArgument, "integer, not True"),
    (lambda: gd.dynamic_slice(x, (0, 0), (1, 1)), InvalidArgument, "integer, not (1, 1)"),
    (lambda: gd.dynamic_slice(x[0, 0], 0, 1), InvalidShape, "axis 0 is out of range for rank 0"),
    (lambda: gd.dynamic_update_slice(x, x, 1), InvalidArgument, "a slice of 2 from 1 is out"),
    (lambda: gd.dynamic_update_slice(x, x[0], n[0]), InvalidShape, "must have the rank of (2, 3)"),
    (lambda: gd.dynamic_update_slice(x, x[:, 1:], 0), InvalidShape, "on every axis but 0"),
    (lambda: gd.dynamic_update_slice(x[:1], x, n[0]), InvalidShape, "a slice of 2 is longer"),
    (lambda: gd.ones(2.5), InvalidArgument, "2.5"),
    (lambda: gd.arange(2, dtype=complex) // 2, InvalidArgument, "complex"),
    (lambda: gd.zeros((2**40, 2**40)), InvalidShape, "overflows"),
    (lambda: gd.ones(2, device="cuda"), InvalidArgument, "not 'cuda'"),
    (lambda: gd.full(2, x), InvalidShape, "full: shapes (2, 3) and (2,)"),
    (lambda: gd.full(3, x), InvalidShape, "(2, 3) does not broadcast to (3,)"),
    (lambda: gd.full_like(n, 300), InvalidArgument, "300"),
    (lambda: gd.full(2, None), InvalidArgument, "NoneType"),
    (lambda: gd.eye(2, k=0.5), InvalidArgument, "0.5"),
    (lambda: gd.tril(n), InvalidShape, "(3,)"),
    (lambda: gd.meshgrid(n, indexing="yx"), InvalidArgument, "'yx'"),
    (lambda: gd.arange(0, 5, 0), InvalidArgument, "zero"),
    (lambda: gd.arange(gd.inf), InvalidArgument, "inf"),
    (lambda: gd.arange("3"), InvalidArgument, "'3'"),
    (lambda: gd.arange(10**400), InvalidArgument, "beyond float64"),
    (lambda: gd.arange(0, 1, 1e-320), InvalidShape, "overflows"),
    (lambda: gd.arange(n[0]), InvalidArgument, "static="),
    (lambda: gd.arange(-1, 3, dtype=gd.uint8), InvalidArgument, "-1"),
    (lambda: gd.arange(3, dtype=bool), InvalidArgument, "not 3"),
    (lambda: gd.linspace(0, 1, -1), InvalidShape, "-1"),
    (lambda: gd.linspace(0, 1, 2.0), InvalidArgument, "2.0"),
    (lambda: gd.linspace(0, 1, dtype=bool), InvalidArgument, "bool"),
    (lambda: gd.linspace("0", 1), InvalidArgument, "strings"),
    (lambda: gd.linspace(0, 300, 3, dtype=gd.uint8), InvalidArgument, "300"),
    (lambda: gd.asarray([x, n]), InvalidShape, "[(2, 3), (3,)]"),
    (lambda: gd.asarray([1], copy=False), InvalidArgument, "list would have to be copied"),
    (lambda: gd.asarray(np.eye(2).T[::-1], copy=False), InvalidArgument, "row-major"),
    (lambda: gd.asarray(x, int, copy=False), InvalidArgument, "float32 into int64"),
    (lambda: gd.from_dlpack([1]), InvalidArgument, "list"),
    (lambda: gd.concat([]), InvalidArgument, "at least one"),
    (lambda: gd.concat(3), InvalidArgument, "not 3"),
    (lambda: gd.concat([x, x.T]), InvalidShape, "(2, 3) and (3, 2)"),
    (lambda: gd.concat([x, n]), InvalidShape, "(2, 3) and (3,)"),
    (lambda: gd.concat([n[0], n[0]]), InvalidShape, "rank 0"),
    (lambda: gd.stack([x, n]), InvalidShape, "(2, 3) and (3,)"),
    (lambda: gd.stack([x], 3), InvalidShape, "axis 3"),
    (lambda: gd.unstack(n[0]), InvalidShape, "rank 0"),
    (lambda: gd.split(n, 2), InvalidShape, "no 2 equal parts"),
    (lambda: gd.split(n, 0), InvalidShape, "no 0 equal parts"),
    (lambda: gd.split(n, n), InvalidArgument, "static="),
    (lambda: gd.flip(x, (0, 0)), InvalidShape, "twice"),
    (lambda: gd.moveaxis(x, (0, 1), 0), InvalidShape, "(0, 1)"),
    (lambda: gd.swapaxes(x, 0, 2), InvalidShape, "axis 2"),
    (lambda: gd.broadcast_arrays(x, x.T), InvalidShape, "(2, 3) and (3, 2)"),
    (lambda: gd.roll(x, (1, 2, 3), (0, 1)), InvalidShape, "3 shifts"),
    (lambda: gd.roll(x, 0.5), InvalidArgument, "0.5"),
    (lambda: gd.roll(n, x[0, 0]), InvalidArgument, "float32"),
    (lambda: gd.tile(x, -1), InvalidShape, "-1"),
    (lambda: gd.repeat(n, n), InvalidArgument, "depend on data"),
    (lambda: gd.repeat(n, [1, 2]), InvalidShape, "shape (2,) do not fit length 3"),
    (lambda: gd.repeat(n, [1, -2, 1]), InvalidArgument, "-2"),
    (lambda: gd.repeat(n, 1.5), InvalidArgument, "1.5"),
    (lambda: gd.repeat(n, [2**62, 2**62, 0]), InvalidShape, "overflows"),
    (lambda: gd.pad(x, -1), InvalidArgument, "-1"),
    (lambda: gd.pad(x, 1.0), InvalidArgument, "1.0"),
    (lambda: gd.pad(x, (1, 2, 3)), InvalidShape, "(1, 2, 3)"),
    (lambda: gd.pad(x, {2: 1}), InvalidShape, "axis 2"),
    (lambda: gd.pad(x, 1, "mean"), InvalidArgument, "'mean'"),
    (lambda: gd.pad(x, 1, "edge", constant_values=1), InvalidArgument, "'edge'"),
    (lambda: gd.pad(x, 1, constant_values=n), InvalidShape, "constant_values"),
    (lambda: gd.pad(n, 1, constant_values=-1), InvalidArgument, "-1"),
    (lambda: gd.pad(x[:0], 1, "wrap"), InvalidShape, "axis 0 of (0, 3)"),
    (lambda: gd.sliding_window_view(x, 2), InvalidShape, "(2,)"),
    (lambda: gd.sliding_window_view(n, 4), InvalidShape, "4 is longer than axis 0 of (3,)"),
    (lambda: gd.sort(n[0]), InvalidShape, "rank 0"),
    (lambda: gd.argsort(x, (0, 1)), InvalidArgument, "(0, 1)"),
    (lambda: gd.sort(n, 0, True), InvalidArgument, "kind"),
    (lambda: gd.top_k(x, 4), InvalidShape, "k is 4"),
    (lambda: gd.top_k(x, -1), InvalidShape, "k is -1"),
    (lambda: gd.searchsorted(x, 1), InvalidShape, "(2, 3)"),
    (lambda: gd.searchsorted(n, 1, "middle"), InvalidArgument, "'middle'"),
    (lambda: gd.searchsorted(n, 1, sorter=[0]), InvalidShape, "(1,)"),
    (lambda: gd.searchsorted(n, 1, sorter=x[0]), InvalidArgument, "float32"),
    (lambda: gd.cumulative_sum(x), InvalidShape, "(2, 3)"),
    (lambda: x.cumprod(2), InvalidShape, "cumprod: axis 2"),
    (lambda: x.all(2), InvalidShape, "all: axis 2"),
    (lambda: gd.diff(x, -1), InvalidArgument, "-1"),
    (lambda: gd.diff(x, prepend=n), InvalidShape, "(3,) and (2, 3)"),
    (lambda: x.var(dtype=int), InvalidArgument, "int64"),
    (lambda: x.std(ddof=1, correction=1), InvalidArgument, "only one"),
    (lambda: x.var(ddof="1"), InvalidArgument, "'1'"),
    (lambda: gd.tensordot(x, x, 1), InvalidShape, "(2, 3) and (2, 3)"),
    (lambda: gd.tensordot(x, n), InvalidShape, "axes 2 of (2, 3) and (3,)"),
    (lambda: gd.tensordot(x, x, (0, 0, 0)), InvalidArgument, "(0, 0, 0)"),
    (lambda: gd.vecdot(x, x[:, :1]), InvalidShape, "(2, 3) and (2, 1)"),
    (lambda: gd.vecdot(x, gd.ones((4, 3))), InvalidShape, "lengths 2 and 4"),
    (lambda: gd.einsum("ij,jk", x, x), InvalidShape, "'j' has lengths 3 and 2"),
    (lambda: gd.einsum("ii", x[:1]), InvalidShape, "'i' has lengths 1 and 3"),
    (lambda: gd.einsum("ijk", x), InvalidShape, "'ijk' do not fit shape (2, 3)"),
    (lambda: gd.einsum("i", x), InvalidShape, "'i' do not fit shape (2, 3)"),
    (lambda: gd.einsum("ij,j", x), InvalidArgument, "2 operands, not 1"),
    (lambda: gd.einsum("ij->k", x), InvalidArgument, "'k'"),
    (lambda: gd.einsum("ij->ii", x), InvalidArgument, "twice"),
    (lambda: gd.einsum("i.j", x), InvalidArgument, "'i.j'"),
    (lambda: gd.einsum("...j->j", x), InvalidShape, "output needs"),
    (lambda: gd.einsum(x, [0, -1]), InvalidArgument, "[0, -1]"),
    (lambda: gd.einsum(x), InvalidArgument, "0 operands, not 1"),
    (lambda: gd.finfo(n), InvalidArgument, "uint8"),
    (lambda: gd.iinfo(bool), InvalidArgument, "bool"),
    (lambda: gd.isdtype(x.dtype, "float"), InvalidArgument, "'float'"),
    (lambda: gd.isdtype(x, "bool"), InvalidArgument, "x.dtype"),
    (lambda: gd.result_type(), InvalidArgument, "needs"),
    (lambda: x.to_device("cpu"), InvalidArgument, "program.on"),
    (lambda: x.__array_namespace__(api_version="2030.12"), InvalidArgument, "2030.12"),
    (lambda: complex(x), InvalidArgument, "gd.download"),
    (lambda: np.from_dlpack(x), InvalidArgument, "gd.download"),
    (lambda: x.item(), InvalidArgument, "gd.download"),
    (lambda: x.tolist(), InvalidArgument, "gd.download"),
    (lambda: x.sort(), InvalidArgument, "gd.sort(x)"),
]


@pytest.mark.parametrize(("build", "kind", "words"), EXPRESSIONS)
def test_a_bad_expression_raises_on_its_own_line(build, kind, words):
    with pytest.raises(kind) as raised:
        build()
    assert words in raised.value.message
    assert raised.value.where == f"{__file__}:{build.__code__.co_firstlineno}"


def contains_itself():
    made = []
    made += made, made
    return made


class Unreadable:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("it is on another device")


MASKED = np.ma.masked_array([1, 2], [True, False])
HOST_DATA = [
    (lambda: [[1, 2], [3]], InvalidShape, "ragged"),
    (lambda: [1, [2]], InvalidShape, "ragged"),
    (contains_itself, InvalidShape, "contains itself"),
    (lambda: np.array(["a"]), InvalidArgument, "strings"),
    (lambda: np.array([None]), InvalidArgument, "object"),
    (lambda: object(), InvalidArgument, "object"),
    (lambda: [2**70], InvalidArgument, "64 bits"),
    (lambda: MASKED, InvalidArgument, "mask"),
    (
        lambda: type("Wrapper", (), {"__array__": lambda *_, **__: MASKED})(),
        InvalidArgument,
        "mask",
    ),
    (lambda: [MASKED, MASKED], InvalidArgument, "mask"),
    (lambda: np.zeros(2, "datetime64[s]"), InvalidArgument, "datetime64"),
    (lambda: np.zeros(2, "i4,f4"), InvalidArgument, "not supported"),
    (Unreadable, InvalidArgument, "another device"),
]


@pytest.mark.parametrize(("make", "kind", "words"), HOST_DATA)
def test_bad_host_data_names_the_cause(make, kind, words):
    for outcome in (gd.run(gd.upload(make())), gd.jit(lambda x: x)(make())):
        assert type(outcome.failure()) is kind
        assert words in outcome.failure().message


def test_a_huge_broadcast_fails_where_it_would_be_stored():
    huge = np.broadcast_to(1.0, (2**55,))
    upload, result = gd.run(gd.upload(huge)), gd.jit(lambda x: x, on="llvm")(huge)
    for outcome, words in (upload, "host"), (result, "256. PiB"):
        assert type(outcome.failure()) is gd.OutOfMemory
        assert words in outcome.failure().message


UPLOADS = [
    ("text", {}, InvalidArgument, "strings"),
    (["1", "2"], {"dtype": gd.int8}, InvalidArgument, "strings"),
    ([1j], {"dtype": gd.float32}, InvalidArgument, "complex"),
    ([300], {"dtype": gd.uint8}, InvalidArgument, "300"),
    ([1, 2, 3], {"shape": (2, 2)}, InvalidShape, "(2, 2)"),
    ([1], {"shape": (2**32, 2**32)}, InvalidShape, "overflows"),
    ([], {"shape": (0, 2**62, 2**62)}, InvalidShape, "overflows"),
    ([1.0], {"pack": gd.PackMode.PREFER_I8}, InvalidArgument, "float64"),
    ([1], {"pack": gd.PackMode.PREFER_F16}, InvalidArgument, "int64"),
    ([True], {"pack": gd.PackMode.PREFER_I8}, InvalidArgument, "bool"),
    ([1], {"pack": "small"}, InvalidArgument, "PackMode"),
]


@pytest.mark.parametrize(("data", "options", "kind", "words"), UPLOADS)
def test_a_bad_upload_is_a_program_that_fails(data, options, kind, words):
    error = gd.run(gd.upload(data, **options)).failure()
    assert type(error) is kind
    assert words in error.message
