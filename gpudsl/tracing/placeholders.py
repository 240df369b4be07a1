"""The placeholders of a loop's body, and the errors for a placeholder that escapes its trace."""

from gpudsl.base import trees
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Placeholder, Source
from gpudsl.tensor.tensor import Tensor

ESCAPED = (
    "a tensor made from the arguments of a jit function or of a loop's body is used outside its "
    "trace: a value leaves one only in what it returns"
)


class LoopArgument(Placeholder):
    """The counter, or a leaf of the carry, that a loop's body is traced with.

    Attributes:
        description: Which argument of which loop it is. Set once the body has returned.
        may_narrow: Whether, if it began as a Python int, it may still take a narrower dtype.
        has_narrowed: Whether the body has relied on that.
    """

    __slots__ = ("description", "has_narrowed", "may_narrow")

    def __init__(self, shape: Shape, dtype: DType, *, may_narrow: bool = False) -> None:
        super().__init__(shape, dtype)
        self.description: str | None = None
        self.may_narrow, self.has_narrowed = may_narrow, False


def has_placeholder(tree: object) -> bool:
    """Whether any tensor in `tree` is computed from the argument of a trace."""
    seen = set(stack := [x._node for x in trees.leaves_in(tree, Tensor)])
    while stack:
        if isinstance((x := stack.pop()).op, Placeholder):
            return True
        stack += (new := [operand for operand in x.operands if operand not in seen])
        seen.update(new)
    return False


def escaped(source: Source) -> InvalidArgument:
    """The error for an attempt to read the elements of a placeholder."""
    if isinstance(source, LoopArgument) and source.description:
        return InvalidArgument(
            f"a tensor made from the {source.description} is used outside its trace: "
            "a value leaves a loop only in the carry that the body returns, or in a scan_loop's y"
        )
    return InvalidArgument(ESCAPED)
