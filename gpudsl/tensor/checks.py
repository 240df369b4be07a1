"""Checks on the values of an argument: at once for host data, and at run time for a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.dtypes import BOOL, I64, U8
from gpudsl.base.errors import LANE_INDEX, InvalidArgument, out_of_range
from gpudsl.base.location import caller
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.node import Node
from gpudsl.tensor.host import element_types, host_array
from gpudsl.tensor.operands import node_of, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

# As the `bounds` of a scalar program's failure, these make its message an `InvalidArgument`.
_AS_INVALID_ARGUMENT = LANE_INDEX, 0


def is_host_data(*values: object) -> bool:
    """Whether none of `values` is a tensor, or a list that holds one."""
    return not any(issubclass(kind, Tensor) for kind in element_types(values))


def array_or_tensor(value: object) -> Any:
    """Host data as a NumPy array, which must not be changed or kept, or else a tensor."""
    return host_array(value, copy=False) if is_host_data(value) else tensor_of(value)


def checked(
    result: AnyTensor, argument: object, is_valid: Callable[[Any], Any], message: str
) -> AnyTensor:
    """`result`, or `InvalidArgument` with `message` unless all of `is_valid(argument)` holds.

    `is_valid` is given a NumPy array or a tensor, so it uses only what both have.
    """
    with np.errstate(all="ignore"):
        verdict = is_valid(array_or_tensor(argument)).all()
    if not isinstance(verdict, Tensor):
        if not verdict:
            raise InvalidArgument(message)
        return result
    holds = s.Variable(0, BOOL)
    failure = s.Fail(s.Reason(caller() or "", message, _AS_INVALID_ARGUMENT))
    body = s.If(holds, (), (failure,)), s.Return((holds,))
    program = s.Program((s.Function("check", (holds,), (BOOL,), body),))
    (passed,) = node.run(program, (), [node_of(verdict)])
    return Tensor(node.apply("where", passed, node_of(result), 0))


def checked_classes(x: Node, axis: int, count: int) -> Node:
    """Integers or bools as int64, each of which must lie in `range(count)`. None wraps.

    `axis` is only for the message.
    """
    if isinstance(x.op, node.HostData):
        known = x.op.array if x.dtype != BOOL else x.op.array.astype(I64)
        if (bad := (known < 0) | (known >= count)).any():
            raise out_of_range(int(known[bad][0]), axis, count)
    return node.check_index(node.cast(x, U8) if x.dtype == BOOL else x, axis, count, wraps=False)
