"""Checks on the values of an argument: at once for host data, and at run time for a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.dtypes import BOOL, I64, U8
from gpudsl.base.errors import BAD_VALUE, InvalidArgument, out_of_range
from gpudsl.base.location import caller
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.node import Node
from gpudsl.tensor.axes import flat
from gpudsl.tensor.host import element_types, host_array
from gpudsl.tensor.operands import node_of, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor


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
    has_failed = failing_at(node_of(~verdict), message)
    return Tensor(node.apply("where", has_failed, 0, node_of(result)))


def failing_at(flags: Node, message: str) -> Node:
    """False, or `InvalidArgument` if a flag is set. `message` is as `device_fault` takes it."""
    if 0 in flags.shape:
        return node.full(False, (), BOOL)
    row = flat(flags)
    first = node.reshape(node.reduce("argmax", row, (0,)), ())
    is_set, position = s.Variable(0, BOOL), s.Variable(1, I64)
    failure = s.Fail(s.Reason(caller() or "", message, (BAD_VALUE, 0)), position)
    body = s.If(is_set, (failure,)), s.Return((is_set,))
    program = s.Program((s.Function("check", (is_set, position), (BOOL,), body),))
    return node.run(program, (), [node.gather(row, first, 0), first])[0]


def checked_classes(x: Node, axis: int, count: int) -> Node:
    """Integers or bools as int64, each of which must lie in `range(count)`. None wraps.

    `axis` is only for the message.
    """
    if isinstance(x.op, node.HostData):
        known = x.op.array if x.dtype != BOOL else x.op.array.astype(I64)
        if (bad := (known < 0) | (known >= count)).any():
            raise out_of_range(int(known[bad][0]), axis, count)
    return node.check_index(node.cast(x, U8) if x.dtype == BOOL else x, axis, count, wraps=False)
