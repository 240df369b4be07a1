"""A user's function, traced for the arguments that it is to be differentiated by."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from gpudsl.base.dtypes import is_inexact
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.trees import describe
from gpudsl.graph import node
from gpudsl.graph.graph import is_multi_result
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Result
from gpudsl.tensor.arguments import integer
from gpudsl.tracing.carries import body_nodes
from gpudsl.transforms.autodiff.linearising import Dual, Tape, or_zeros
from gpudsl.transforms.autodiff.rules import FORWARD, REVERSE
from gpudsl.transforms.dependence import can_fail, mask_of
from gpudsl.transforms.functions import Tensors, call, tensors_only
from gpudsl.transforms.ops.markers import anchored
from gpudsl.transforms.replay import Closure, enclosed, placeholder

ArgNums: TypeAlias = int | Sequence[int]


class Traced(NamedTuple):
    """A function, traced for the arguments to differentiate by.

    Its outputs are the tensors of `result`, and then those of `aux`.
    """

    name: str
    function: Closure
    arguments: list[Tensors]
    result: Tensors
    aux: Tensors

    @property
    def inputs(self) -> list[Node]:
        """The tensors of the arguments."""
        return [x for argument in self.arguments for x in argument.nodes]

    @property
    def wanted(self) -> int:
        """The set of the outputs that have derivatives."""
        return mask_of(is_inexact(x.dtype) for x in self.result.nodes)

    def per_argument(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Trees like the arguments, from a value for each input."""
        rest = iter(values)
        return tuple(x.of([next(rest) for _ in x.nodes]) for x in self.arguments)

    def push_forward(self, tangents: Sequence[Node | None]) -> tuple[list[Node], list[Node]]:
        """Forward mode: the outputs, and their tangents."""
        duals = [*map(Dual, self.inputs, tangents), *map(Dual, self.function.captured)]
        since, outputs = (
            node.next_serial(),
            FORWARD.linearise(self.function.body, duals, self.wanted),
        )
        values = [x.primal for x in outputs]
        return values, failing_too([or_zeros(t, x) for x, t in outputs], values, since)

    def record(self) -> Tape:
        """The first half of reverse mode."""
        every = (1 << len(self.inputs)) - 1
        return REVERSE.record(
            self.function.body, [*self.inputs, *self.function.captured], every, self.wanted
        )

    def pull_back(self, tape: Tape, cotangents: Sequence[Node | None]) -> list[Node]:
        """The second half: the cotangent of each input, in its dtype."""
        found = tape.pull_back([*cotangents, *(None for _ in self.aux.nodes)])
        return [node.cast(found[k], x.dtype) for k, x in enumerate(self.inputs)]


def trace_by(
    name: str,
    f: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    numbers: Sequence[int],
    has_aux: bool = False,
) -> Traced:
    """Traces `f` for the arguments at `numbers`. `name` is the transformation's, for errors."""
    arguments = [Tensors(args[k], f"argument {k}") for k in numbers]
    for place, x in (pair for argument in arguments for pair in argument.places()):
        if not is_inexact(x.dtype):
            raise InvalidArgument(
                f"{name}: {place} is {x.dtype}, which has no derivative: make it a float, or "
                "leave it out of the arguments to differentiate by"
            )
    since, given = node.next_serial(), list(args)
    leaves = [list(map(placeholder, argument.nodes)) for argument in arguments]
    for k, argument, nodes in zip(numbers, arguments, leaves, strict=True):
        given[k] = argument.of(nodes)
    returned, extra = call(f, given, kwargs), None
    if has_aux:
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise InvalidArgument(
                f"{name}: with has_aux the function must give a pair, not {describe(returned)}"
            )
        returned, extra = returned
    result, aux = Tensors(returned, "the result", is_argument=False), tensors_only(extra)
    if not any(is_inexact(x.dtype) for x in result.nodes):
        found = result.nodes[0].dtype if result.nodes else describe(returned)
        raise InvalidArgument(f"{name}: the result is {found}, which has no derivative")
    function = enclosed([*result.nodes, *aux.nodes], [x for nodes in leaves for x in nodes], since)
    return Traced(name, function, arguments, result, aux)


def argument_numbers(name: str, argnums: Any, count: int | None = None) -> list[int]:
    """The positions that `argnums` names, among `count` arguments once that is known."""
    given = [
        integer(f"{name}: argnums", k)
        for k in (argnums if isinstance(argnums, tuple | list | range) else [argnums])
    ]
    if count is None:
        return given
    for k in given:
        if not -count <= k < count:
            raise InvalidArgument(
                f"{name}: argnums has {k}, but {count} arguments were given by position"
            )
    if len(numbers := [k % count for k in given]) != len(set(numbers)):
        raise InvalidArgument(f"{name}: argnums {argnums} names an argument twice")
    return numbers


def as_asked(argnums: Any, values: tuple[Any, ...]) -> Any:
    """A value for each of `argnums`: as a tuple, unless that is one number."""
    return values if isinstance(argnums, tuple | list | range) else values[0]


def failing_too(derivatives: Sequence[Node], values: Sequence[Node], since: int) -> list[Node]:
    """`derivatives`, which fail if `values` do, even if they need nothing that is checked."""
    needed, checks = body_nodes(derivatives, since), {}
    for x in sorted(body_nodes(values, since) - needed, key=lambda x: x.serial):
        owner = x.operands[0] if isinstance(x.op, Result) else x
        if (
            x.serial > since
            and owner not in needed
            and not is_multi_result(x.op)
            and can_fail(owner)
        ):
            checks[owner] = x
    return [anchored(x, list(checks.values())) for x in derivatives]
