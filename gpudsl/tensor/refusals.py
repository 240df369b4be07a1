"""The errors for Python that needs a tensor's value, with advice that works in that place."""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.node import Node, Placeholder

DOWNLOAD = "write `value = yield from gd.download(x)`, or return it from a jit function"
STATIC = "give a jit function such an argument as an int or a tuple, or name it in static="

_TABLE = (
    "write `gd.asarray(table)[i]`, or `gd.stack(tensors)[i]` for a list of tensors; "
    "a slice of `n` is `gd.dynamic_slice(table, i, n)`"
)
_UPDATE = "write `table = gd.asarray(table).at[i].set(value)`"


def refused(message: str) -> Callable[..., NoReturn]:
    """A method that raises `InvalidArgument`."""

    def method(*_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(message)

    return method


def needs_value(what: str, instead: str, traced: str | None = None) -> Callable[..., NoReturn]:
    """A method of `Tensor` that says to do `instead`.

    It says `traced` for a tensor made from the arguments of a `jit` function or of a loop's body,
    since that cannot be downloaded.
    """

    def method(*args: Any, **_: Any) -> NoReturn:
        problem, advice = what, traced if traced and _is_traced(args[0]._node) else instead
        if subscript := _subscript_advice(sys._getframe(1)):
            problem, advice = "an index into a NumPy array or a list", subscript
        message = f"{problem} needs the tensor's value, which is not computed: {advice}"
        raise InvalidArgument(message)

    return method


def _subscript_advice(frame: FrameType) -> str | None:
    """What to write in place of the subscript that `frame` is running, if it is running one."""
    *_, running = (x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti)
    if running.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or running.argrepr == "[]":
        return _TABLE
    return _UPDATE if running.opname in ("STORE_SUBSCR", "STORE_SLICE") else None


def _is_traced(root: Node) -> bool:
    stack, seen = [root], {root}
    while stack:
        if isinstance((x := stack.pop()).op, Placeholder):
            return True
        stack += set(x.operands) - seen
        seen.update(x.operands)
    return False
