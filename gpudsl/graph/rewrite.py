"""The graph-rewrite engine, with which every graph-to-graph pass is written.

`rewrite` replays a graph in order. Each step is offered to the rules, and is copied if they all
decline it. A rule that turns `x - x` into zero looks like this:

    def cancel(rewriter: Rewriter, step: Step) -> Replacement:
        if step.op == Map("subtract") and step.operands[0] == step.operands[1]:
            return rewriter.full(0, step.shape, step.dtype)
        return None

    rewrite(graph, [Rule(Map, cancel)])

On the way the engine enters bodies, drops steps that were dead (DCE), merges equal steps if asked
(CSE), and records the origins of each new step, from which errors and profiles find source lines.
When the environment has `GPUDSL_VALIDATE=1`, it validates the result.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence, Set
from types import UnionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.cancellation import checkpoint
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import InvalidArgument, KernelFailed
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Operation, Path, Shape, Step, bodies_of, with_bodies
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Branch, Broadcast, Call, Constant, Input, Loop, Reshape, Result
from gpudsl.graph.validation import validate_intermediate

# What stands for a step in the new graph: a position, or one for each result of a multi-result
# step. None declines. `()` drops a step, all of whose users the rules must then replace.
Replacement: TypeAlias = int | Sequence[int] | None
# Gives the outputs of the new graph, from the new positions of the old outputs.
Epilogue: TypeAlias = Callable[["Rewriter", list[int]], Sequence[int]]


class Rule(NamedTuple):
    """`apply` is offered each step whose operation is an instance of `op_type`.

    The operands of the step that it is given are already positions in the new graph.
    """

    op_type: type | UnionType
    apply: Callable[[Rewriter, Step], Replacement]


def rewrite(
    graph: Graph, rules: Sequence[Rule], epilogue: Epilogue | None = None, *, cse: bool = False
) -> Graph:
    """`graph` after `rules`, of which the first that does not decline a step replaces it.

    A graph with no operation for any rule is returned as it is.

    With `cse`, equal steps become one. That adds uses to a step, so it must not come before a pass
    that looks for a sole use, as those for attention, sliced sorts and nested assemblies do.
    """
    if epilogue is None and not _applies(rules, graph):
        return graph
    checkpoint()
    result = Rewriter(rules, cse).run(graph, _own_origins(graph, ()), epilogue)
    if result == graph:  # Most passes change nothing, so what is known of the old graph holds.
        vars(result).update(use_counts=graph.use_counts, op_types=graph.op_types)
    if os.environ.get("GPUDSL_VALIDATE") == "1":
        try:
            validate_intermediate(result)
        except InvalidArgument as error:
            names = (getattr(rule.apply, "__qualname__", repr(rule.apply)) for rule in rules)
            message = f"the rules {', '.join(names)} made an invalid graph: {error.message}"
            raise KernelFailed(message) from None
    return result


def _applies(rules: Sequence[Rule], graph: Graph) -> bool:
    return any(issubclass(found, rule.op_type) for found in graph.op_types for rule in rules)


def _own_origins(graph: Graph, prefix: Path) -> Sequence[Set[Path]]:
    """A graph that no pass has made is the user's, so each step is its own origin."""
    return graph.origins or [{(*prefix, position)} for position in range(len(graph.steps))]


class _Replay:
    """A graph that is being replayed, and how far that has come."""

    def __init__(self, graph: Graph, origins: Sequence[Set[Path]] | None) -> None:
        self.graph, self.position = graph, 0
        self.values: dict[int, Any] = {}  # The replacement of each old step so far.
        self.origins = origins  # None if all of its steps take those of the step it replaces.


class Rewriter:
    """Builds one new graph, or one body of it. Rules add steps through it.

    Attributes:
        steps: The new steps so far.
        origins: The steps of the user's graph that the step being rewritten stands for.
    """

    _replay: _Replay

    def __init__(self, rules: Sequence[Rule], cse: bool, origins: Set[Path] = frozenset()) -> None:
        self.steps: list[Step] = []
        self.origins = origins
        self._rules, self._cse = rules, cse
        self._rules_by_type: dict[type, list[Rule]] = {}
        self._unseen: set[type] = set()  # The operations that are only ever copied.
        self._positions: dict[Step, int] = {}
        self._step_origins: list[Set[Path]] = []

    @property
    def source(self) -> Graph:
        """The old graph, or body, that holds the step being rewritten."""
        return self._replay.graph

    @property
    def position(self) -> int:
        """Where the step being rewritten is in `source`."""
        return self._replay.position

    def replacement(self, position: int) -> int:
        """The new step that stands for an earlier step of `source`."""
        return int(self._replay.values[position])

    def is_sole_use(self, number: int) -> bool:
        """Whether nothing else uses the `number`th operand of the step being rewritten."""
        operand = self.source.steps[self.position].operands[number]
        is_local = not isinstance(self.source.steps[operand].op, Input)
        return is_local and self.source.use_counts[operand] == 1

    def add(self, op: Operation, operands: Sequence[int], shape: Shape, dtype: DType) -> int:
        """Adds a step that the rules do not see, and gives its position."""
        return self.keep(Step(op, tuple(operands), shape, dtype))

    def keep(self, step: Step) -> int:
        """Like `add`, for a whole step."""
        end = len(self.steps)
        position = self._positions.setdefault(step, end) if self._cse else end
        if position == end:
            self.steps.append(step)
            # A set that may grow is a copy, since the old graph shares the others.
            self._step_origins.append({*self.origins} if self._cse else self.origins)
        else:
            self._step_origins[position] |= self.origins
        return position

    def full(self, value: float, shape: Shape, dtype: DType) -> int:
        """Adds a tensor whose elements are all `value`."""
        scalar = self.add(Constant(np.array(value, dtype).tobytes()), (), (), dtype)
        if not shape:
            return scalar
        return self.add(Broadcast(), [self.reshape(scalar, (1,) * len(shape))], shape, dtype)

    def reshape(self, operand: int, shape: Shape) -> int:
        """Adds a `Reshape`, unless `operand` has that shape already."""
        _, _, old_shape, dtype = self.steps[operand]
        return operand if old_shape == shape else self.add(Reshape(), [operand], shape, dtype)

    def expand(self, f: Callable[..., Sequence[Node]], *operands: int) -> list[int]:
        """Adds the steps that a function of nodes builds from `operands`, unseen by the rules."""
        graph = define(f, *(self.steps[operand] for operand in operands))
        return self._play(_Replay(graph, None), operands, apply_rules=False)

    def inline(self, graph: Graph, operands: Sequence[int]) -> list[int]:
        """Replays `graph` through the rules, with `operands` as its inputs. Gives its outputs."""
        return self._play(_Replay(graph, None), operands)

    def body(
        self, number: int, rules: Sequence[Rule] | None = None, epilogue: Epilogue | None = None
    ) -> Graph:
        """The `number`th body of the step being rewritten, after `rules` or else this pass's.

        The engine does this for each step that it copies. A rule that replaces one calls it.
        """
        op = self.source.steps[self.position].op
        body, rules = bodies_of(op)[number], self._rules if rules is None else rules
        is_inlined = self._replay.origins is None and not isinstance(op, Call)
        if epilogue is None and not is_inlined and not _applies(rules, body):
            return body
        # The inside of a call is blamed on the call. Only loops and branches have lines within.
        has_lines = not (is_inlined or isinstance(op, Call))
        origins = _own_origins(body, (*min(self.origins), number)) if has_lines else None
        return Rewriter(rules, self._cse, self.origins).run(body, origins, epilogue)

    def run(
        self, graph: Graph, origins: Sequence[Set[Path]] | None, epilogue: Epilogue | None
    ) -> Graph:
        """The engine's entry: replays `graph`, whose steps have these `origins`."""
        self._replay = _Replay(graph, origins)
        outputs: Sequence[int] = self._play(self._replay, None)
        if epilogue is not None:
            self.origins = frozenset()
            outputs = epilogue(self, list(outputs))
        # A rule may hold this rewriter, and only the cyclic collector could then free the graph.
        self._rules, self._rules_by_type = (), {}
        return Graph(tuple(self.steps), tuple(outputs), origins=self._step_origins)

    def _play(
        self, replay: _Replay, inputs: Sequence[int] | None, *, apply_rules: bool = True
    ) -> list[int]:
        outer, self._replay = self._replay, replay
        graph, origins, use_counts = replay.graph, replay.origins, replay.graph.use_counts
        values, value_of = replay.values, replay.values.__getitem__
        for position, (op, old_operands, shape, dtype) in enumerate(graph.steps):
            if not use_counts[position]:
                continue
            operands = tuple(map(value_of, old_operands))
            if inputs is not None and type(op) is Input:
                values[position] = inputs[op.index]
            elif type(op) is Result and not isinstance(operands[0], int):
                values[position] = operands[0][op.index]
            else:
                replay.position = position
                if origins is not None:
                    self.origins = origins[position]
                step = tuple.__new__(Step, (op, operands, shape, dtype))  # It runs no Python.
                is_seen = apply_rules and type(op) not in self._unseen
                values[position] = self._apply(step) if is_seen else self.keep(step)
        self._replay = outer
        return [values[output] for output in graph.outputs]

    def _apply(self, step: Step) -> int | Sequence[int]:
        op_type = type(step.op)
        if (rules := self._rules_by_type.get(op_type)) is None:
            rules = [rule for rule in self._rules if issubclass(op_type, rule.op_type)]
            self._rules_by_type[op_type] = rules
            if not rules and op_type not in (Loop, Branch, Call):
                self._unseen.add(op_type)
        for rule in rules:
            if (replacement := rule.apply(self, step)) is not None:
                return replacement
        if op_type in (Loop, Branch, Call):
            bodies = [self.body(number) for number in range(len(bodies_of(step.op)))]
            step = step._replace(op=with_bodies(step.op, bodies))
        return self.keep(step)
