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
    (lambda: x.astype(complex), InvalidArgument, "complex"),
    (lambda: x.astype("real"), InvalidArgument, "'real' is not a dtype"),
    (lambda: x.astype(None), InvalidArgument, "None"),
    (lambda: x & x, InvalidArgument, "float32"),
    (lambda: -(x > 0), InvalidArgument, "bool"),
    (lambda: n + 300, InvalidArgument, "300 does not fit uint8"),
    (lambda: x + 10**5000, InvalidArgument, "does not fit"),
    (lambda: n.astype(int) ** -1, InvalidArgument, "negative power"),
    (lambda: x + "1", InvalidArgument, "strings"),
    (lambda: x * 1j, InvalidArgument, "complex"),
    (lambda: x + gd.pure(x), InvalidArgument, "yield from"),
    (lambda: bool(x), InvalidArgument, "gd.where"),
    (lambda: float(x), InvalidArgument, "gd.download"),
    (lambda: int(x), InvalidArgument, "gd.download"),
    (lambda: np.asarray(x), InvalidArgument, "gd.download"),
    (lambda: np.linalg.norm(x), InvalidArgument, "NumPy's norm"),
    (lambda: x.__setitem__(0, 1), InvalidArgument, "immutable"),
    (lambda: gd.Tensor([1]), InvalidArgument, "gd.upload"),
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
    (lambda: np.zeros(2, complex), InvalidArgument, "complex"),
    (lambda: [1j], InvalidArgument, "complex"),
    (lambda: np.complex64(1), InvalidArgument, "complex"),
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
    (lambda: np.broadcast_to(1.0, (2**55,)), gd.OutOfMemory, "host"),
]


@pytest.mark.parametrize(("make", "kind", "words"), HOST_DATA)
def test_bad_host_data_names_the_cause(make, kind, words):
    for outcome in (gd.run(gd.upload(make())), gd.jit(lambda x: x)(make())):
        assert type(outcome.failure()) is kind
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
