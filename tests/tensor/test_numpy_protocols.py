"""NumPy's own functions, given tensors, against the same calls on arrays."""

import functools
import operator

import numpy as np
import pytest

import gpudsl as gd

A = np.float32([[0.5, 0.25, 0.75], [0.125, 1.0, 0.375]])
UFUNCS = sorted({f.__name__ for f in vars(np).values() if isinstance(f, np.ufunc)} & {*gd.__all__})
CALLS = """
np.sum(x); np.sum(x, 1, None, None, True); np.sum(a=x, axis=0, dtype=np.float64, where=True)
np.amax(x, 0); np.amin(x, axis=1, keepdims=True); np.argmax(x, 1, None); np.all(x, 0)
np.mean(x, (0, 1)); np.std(x, 0, None, None, 1); np.var(x, correction=1); np.prod(x, 0)
np.concatenate([A, x], 1); np.stack((x, A), axis=-1); np.split(x, 3, 1)[1]; np.tile(x, reps=2)
np.where(x > 0.4, x, 0); np.where(A > 0.4, 0, x); np.clip(x, None, 0.5)
np.clip(x, a_min=0.3, a_max=1)
np.reshape(x, (3, 2), order="C"); np.transpose(x, (1, 0)); np.transpose(x); np.ravel(x)
np.flip(x, 1)
np.sort(x, 0); np.argsort(x, kind="stable"); np.sort(x, axis=None); np.cumsum(x); np.diff(x, 1, 0)
np.einsum("ij,kj->ik", x, A); np.dot(A, x.T); np.tensordot(x, A, axes=([1], [1]))
np.outer(x[0], A[0])
np.pad(x, 1, constant_values=2); np.round(x, 1); np.around(x, decimals=1); np.roll(x, 1, 1)
np.zeros_like(x, np.int8); np.full_like(x, 2); np.take(x, [1], 1); np.repeat(x, 2, 0); np.triu(x, 1)
np.searchsorted(np.sort(x[0]), v=A, side="right"); np.expand_dims(x, 1); np.squeeze(x[:1], 0)
np.meshgrid(x[0], x[1], indexing="ij")[0]; np.broadcast_to(x, (2, 2, 3)); np.moveaxis(x, 0, 1)
np.lib.stride_tricks.sliding_window_view(x, 2, 1); np.linspace(x[0, 0], x[1, 1], 3)
np.vecdot(x, A, axis=0); np.linalg.vecdot(x, A, axis=0); np.linalg.matrix_transpose(x)
np.linalg.matmul(x, A.T); np.linalg.outer(x[0], A[1]); np.linalg.tensordot(x, A.T, axes=1)
np.add.reduce(x); np.maximum.reduce(x, 1, keepdims=True); np.logical_or.reduce(x > 0.8, axis=None)
np.multiply.accumulate(x); np.add.accumulate(x, 1); np.subtract.outer(x, A[0])
np.add.outer(A[0], x)
x.reshape(np.size(x)); x.reshape(np.shape(x)[::-1]); x * np.ndim(x) * np.size(x, 1); A.T @ x
"""


def agree(f, x=A):
    found, expected = gd.jit(f, "cpu")(x).unwrap(), np.asarray(f(x))
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_functions(call):
    agree(eval(f"lambda x: {call}"))


@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs(name):
    ufunc = getattr(np, name)
    x = A[:, :2] if "f" in "".join(ufunc.types) else np.int32([[1, 2], [3, 4]])
    with np.errstate(all="ignore"):
        agree(lambda y: ufunc(*[x, y][-ufunc.nin :]), x)


@pytest.mark.parametrize("left", [A, np.float64(2), np.int8(2), np.array(2.0), np.True_])
def test_an_array_on_the_left_of_an_operator(left):
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "ge", "eq", "ne"]:
        agree(functools.partial(getattr(operator, name), left))


REFUSED = {
    "operator.iadd(A.copy(), x)": "a = a",
    "np.sqrt(x, out=A.copy())": "in place",
    "np.add.at(A.copy(), 0, x[0])": "in place",
    "np.sum(x, out=A.copy())": "'out'",
    "np.add(x, 1, where=A > 0)": "'where'",
    "np.max(x, initial=9)": "'initial'",
    "np.reshape(x, 6, order='F')": "'order'",
    "np.where(x)": "gd.where",
    "np.nonzero(x)": "yield from gd.nonzero",
    "np.spacing(x)": "gd.download",
    "np.emath.sqrt(x)": "gd.download",
    "np.linalg.cond(x)": "linalg.cond cannot",
    "np.subtract.reduce(x)": "subtract.reduce",
    "np.add(np.ma.masked_array(A), x)": "mask",
}


@pytest.mark.parametrize("call", REFUSED)
def test_what_has_no_counterpart_is_refused(call):
    with pytest.raises(gd.InvalidArgument, match=REFUSED[call]):
        eval(f"lambda x: {call}")(gd.asarray(A))
