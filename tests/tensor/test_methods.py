import ast
import inspect

import pytest

import gpudsl as gd
from gpudsl.tensor.methods import METHODS


def test_the_methods_with_a_static_type_are_those_that_are_attached():
    (tensor,) = ast.parse(inspect.getsource(gd.Tensor)).body
    declared = set()
    for statement in tensor.body[-1].body:
        match statement:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                declared.add(name)
            case ast.Assign(targets):
                declared.update(target.id for target in targets)
    assert declared == {*METHODS, "__array_namespace__"}


def test_a_tensor_is_unhashable_since_equality_is_elementwise():
    with pytest.raises(TypeError, match="unhashable"):
        hash(gd.zeros(2))
