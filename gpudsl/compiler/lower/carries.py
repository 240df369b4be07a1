"""Gives a loop further carries while its body is rewritten. They go after the old ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudsl.graph.graph import Graph, Step, TensorType
from gpudsl.graph.primitives import Input, Loop
from gpudsl.graph.rewrite import Rewriter


class _Carry(NamedTuple):
    initial: Callable[[Rewriter, Sequence[int]], int]
    following: Callable[[Rewriter], int]


class NewCarries:
    """Those of the loop `step`."""

    def __init__(self, step: Step) -> None:
        self._step, self._carries = step, list[_Carry]()

    def add(
        self,
        body: Rewriter,
        tensor_type: TensorType,
        initial: Callable[[Rewriter, Sequence[int]], int],
        following: Callable[[Rewriter], int],
    ) -> int:
        """Adds a carry, and gives the step of the body that has its value as a pass starts.

        `initial` adds its first value before the loop, given the loop's operands. `following` adds
        its next value at the end of the body, and may add further carries.
        """
        self._carries.append(_Carry(initial, following))
        return body.add(Input(len(self._step.operands) + len(self._carries) - 1), (), *tensor_type)

    def outputs(self, body: Rewriter, outputs: list[int]) -> list[int]:
        """The epilogue for the body."""
        return [*outputs, *(carry.following(body) for carry in self._carries)]

    def add_loop(self, rewriter: Rewriter, body: Graph) -> int:
        """Adds the loop, with its rewritten `body`."""
        loop, operands, shape, dtype = self._step
        assert isinstance(loop, Loop)
        old, new = len(loop.body.outputs), len(self._carries)

        def renumbered(step: Step) -> Step:
            if not isinstance(step.op, Input) or (number := step.op.index) < old:
                return step
            shift = new if number < len(operands) else old - len(operands)
            return step._replace(op=Input(number + shift))

        body = Graph(tuple(map(renumbered, body.steps)), body.outputs, origins=body.origins)
        initial = [carry.initial(rewriter, operands) for carry in self._carries]
        every = *operands[:old], *initial, *operands[old:]
        return rewriter.add(Loop(body, loop.trips), every, shape, dtype)
