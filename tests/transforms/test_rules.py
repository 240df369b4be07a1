"""Each table of rules is complete."""

import typing

import numpy as np

import gpudsl as gd
from gpudsl.base.dtypes import F32, is_float
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import primitives as p
from gpudsl.graph.composites import COMPOSITES, INNER, call
from gpudsl.graph.scalar_ops import SCALAR_OPS, signature
from gpudsl.transforms.autodiff import rules as derivatives
from gpudsl.transforms.autodiff.slopes import SLOPES
from gpudsl.transforms.autodiff.transposing import Opaque
from gpudsl.transforms.batching import rules as batching

# These have no operand, or the engine takes them itself. A call goes by its name.
UNRULED = {p.Input, p.Parameter, p.Constant, p.Iota, p.Result, p.Call}
INTEGER_VALUED = {p.CheckIndex, p.Sort}


def concrete(base):
    return [y for x in base.__subclasses__() for y in concrete(x) or [x]]


def operations():
    kinds = {*typing.get_args(p.Primitive), *concrete(p.TraceOp)} - UNRULED - {Opaque}
    return kinds | (COMPOSITES.keys() - INNER.keys())


def names(operations):
    return sorted(getattr(x, "__name__", x) for x in operations)


def test_every_operation_has_a_derivative():
    assert names(operations() - INTEGER_VALUED ^ set(derivatives.RULES)) == []


def test_every_operation_has_a_batching_rule():
    assert names(operations() ^ set(batching.RULES)) == []


def test_every_scalar_operation_on_floats_has_a_slope_for_each_operand():
    arities = {"where": 3}
    for name, (ufunc, _) in SCALAR_OPS.items():
        try:
            if ufunc and is_float(signature(name, (F32,) * ufunc.nin)[-1]):
                arities[name] = ufunc.nin
        except InvalidArgument:
            pass
    assert names(arities.keys() ^ SLOPES.keys()) == []
    assert [name for name, row in SLOPES.items() if len(row) not in (0, arities[name])] == []


def test_the_attention_composite_has_the_derivatives_of_its_decomposition():
    def called(scores, values):
        return gd.Tensor(*call("attention", scores._node, values._node, guarded=True))

    def slopes(f):
        return gd.jit(gd.grad(lambda *xs: gd.sin(gd.vmap(f)(*xs)).sum(), (0, 1)), on="cpu")

    xs = np.random.default_rng(0).standard_normal((2, 3, 6, 6))
    expected = slopes(lambda scores, values: gd.nn.softmax(scores) @ values)(*xs).unwrap()
    np.testing.assert_allclose(slopes(called)(*xs).unwrap(), expected)
