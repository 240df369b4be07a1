"""`grad` and its kin: the derivatives of pure functions of trees of tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar, overload

from gpudsl.base.dtypes import accumulator, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.base.trees import describe
from gpudsl.graph import node
from gpudsl.graph.graph import is_multi_result
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Result
from gpudsl.tensor.arguments import flag, integer
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tracing.carries import body_nodes
from gpudsl.transforms.autodiff.linearising import Dual, Tape, or_zeros
from gpudsl.transforms.autodiff.rules import FORWARD, REVERSE
from gpudsl.transforms.autodiff.slopes import widened
from gpudsl.transforms.batching.lanes import Lanes, Value
from gpudsl.transforms.dependence import can_fail, mask_of
from gpudsl.transforms.functions import Tensors, call, tensors_only, wrapping
from gpudsl.transforms.mapping import apply_in_lanes
from gpudsl.transforms.ops.markers import CustomVJP, anchored
from gpudsl.transforms.replay import Closure, closure, enclosed, placeholder

A = TypeVar("A")
R = TypeVar("R")
P = ParamSpec("P")

ArgNums: TypeAlias = int | Sequence[int]


class _Traced(NamedTuple):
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
        return mask_of(is_float(x.dtype) for x in self.result.nodes)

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
        return values, _failing_too([or_zeros(t, x) for x, t in outputs], values, since)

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


def _trace(
    name: str,
    f: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    numbers: Sequence[int],
    has_aux: bool = False,
) -> _Traced:
    arguments = [Tensors(args[k], f"argument {k}") for k in numbers]
    for place, x in (pair for argument in arguments for pair in argument.places()):
        if not is_float(x.dtype):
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
    if not any(is_float(x.dtype) for x in result.nodes):
        found = result.nodes[0].dtype if result.nodes else describe(returned)
        raise InvalidArgument(f"{name}: the result is {found}, which has no derivative")
    function = enclosed([*result.nodes, *aux.nodes], [x for nodes in leaves for x in nodes], since)
    return _Traced(name, function, arguments, result, aux)


def _numbers(name: str, argnums: Any, count: int | None = None) -> list[int]:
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


def _as_asked(argnums: Any, values: tuple[Any, ...]) -> Any:
    return values if isinstance(argnums, tuple | list | range) else values[0]


def _failing_too(derivatives: Sequence[Node], values: Sequence[Node], since: int) -> list[Node]:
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


def _value_and_grad(name: str, f: Any, argnums: ArgNums, has_aux: bool) -> Callable[..., Any]:
    _numbers(name, argnums)
    has_aux = flag(f"{name}: has_aux", has_aux)

    @wrapping(name, f)
    def both(*args: Any, **kwargs: Any) -> Any:
        traced = _trace(name, f, args, kwargs, _numbers(name, argnums, len(args)), has_aux)
        if traced.result.paths != [""]:
            raise InvalidArgument(
                f"{name}: the result must be one scalar, not {describe(traced.result.tree)}: pass "
                "has_aux=True for a pair of a scalar and more, or use gd.jacobian"
            )
        if shape := traced.result.nodes[0].shape:
            raise InvalidShape(
                f"{name}: the result must have shape (), not {shape}: sum it, or use gd.jacobian "
                "for all of its derivatives, or gd.vmap for one gradient of each example"
            )
        since, tape = node.next_serial(), traced.record()
        value, *aux = tape.outputs
        cotangents = traced.pull_back(tape, [node.full(1, (), accumulator(value.dtype))])
        gradient = _as_asked(argnums, traced.per_argument(_failing_too(cotangents, [value], since)))
        result = traced.result.of([value])
        return ((result, traced.aux.of(aux)) if has_aux else result), gradient

    return both


@overload
def value_and_grad(
    f: Callable[Concatenate[A, P], R], argnums: Literal[0] = 0, *, has_aux: Literal[False] = False
) -> Callable[Concatenate[A, P], tuple[R, A]]: ...
@overload
def value_and_grad(
    f: Callable[P, Any], argnums: ArgNums = 0, *, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]: ...
def value_and_grad(
    f: Callable[..., Any], argnums: ArgNums = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""
    return _value_and_grad("value_and_grad", f, argnums, has_aux)


@overload
def grad(
    f: Callable[Concatenate[A, P], R], argnums: Literal[0] = 0, *, has_aux: Literal[False] = False
) -> Callable[Concatenate[A, P], A]: ...
@overload
def grad(
    f: Callable[P, Any], argnums: ArgNums = 0, *, has_aux: bool = False
) -> Callable[P, Any]: ...
def grad(
    f: Callable[..., Any], argnums: ArgNums = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, by reverse mode.

    Args:
        f: A pure function of trees of tensors, whose result is a float of shape `()`.
        argnums: The position of the argument to differentiate by, which is a tree of floats. The
            gradient is a tree like it. Several positions give a tuple of gradients.
        has_aux: Whether `f` gives `(result, aux)`. The new function then gives `(gradient, aux)`.
    """
    both = _value_and_grad("grad", f, argnums, has_aux)

    @wrapping("grad", f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., R], *primals: Any) -> tuple[R, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and the function that pulls a cotangent of that result back.

    That function takes a tree like the result, in which None is zero, and gives a tuple with a
    cotangent for each of `primals`. It may be called many times, and under `vmap`.
    """
    wrapping("vjp", f)
    traced = _trace("vjp", f, primals, {}, range(len(primals)))
    since, tape = node.next_serial(), traced.record()

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        given = traced.result.matching("vjp", cotangent, "the cotangent")
        floats = [widened(x) if x and is_float(x.dtype) else None for x in given]
        return traced.per_argument(
            _failing_too(traced.pull_back(tape, floats), tape.outputs, since)
        )

    return traced.result.of(tape.outputs), pull_back


def jvp(f: Callable[..., R], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[R, R]:
    """`f(*primals)`, and its derivative in the direction `tangents`, by forward mode.

    Both are tuples with a tree for each argument. Any integer or bool in the result has None as
    its derivative.
    """
    wrapping("jvp", f)
    if not all(isinstance(x, tuple | list) for x in (primals, tangents)) or len(primals) != len(
        tangents
    ):
        raise InvalidArgument(
            "jvp: primals and tangents must be tuples with an item for each argument, not "
            f"{describe(primals)} and {describe(tangents)}"
        )
    traced = _trace("jvp", f, primals, {}, range(len(primals)))
    pairs = zip(traced.arguments, tangents, strict=True)
    given = [
        x and widened(x)
        for argument, tree in pairs
        for x in argument.matching("jvp", tree, "its tangent")
    ]
    values, found = traced.push_forward(given)
    rounded = (
        node.cast(t, y.dtype) if is_float(y.dtype) else None
        for y, t in zip(values, found, strict=True)
    )
    return traced.result.of(values), traced.result.of(list(rounded))


def jacobian(f: Callable[P, Any], argnums: ArgNums = 0) -> Callable[P, Any]:
    """The function that gives every first derivative of `f`.

    Its result is a tree like that of `f`. In place of each tensor `y` it has what `grad` would,
    with the shape `y.shape + x.shape` for each tensor `x`. It uses forward mode unless `f` has
    fewer outputs than inputs, or calls a `custom_vjp`.
    """
    return _jacobian("jacobian", f, argnums)


def hessian(f: Callable[P, Any], argnums: ArgNums = 0) -> Callable[P, Any]:
    """The function that gives every second derivative of `f`: the `jacobian` of its `jacobian`."""
    return _jacobian("hessian", _jacobian("hessian", f, argnums), argnums)


def _jacobian(name: str, f: Any, argnums: ArgNums) -> Callable[..., Any]:
    _numbers(name, argnums)

    @wrapping(name, f)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        traced = _trace(name, f, args, kwargs, _numbers(name, argnums, len(args)))
        for place, y in traced.result.places():
            if not is_float(y.dtype):
                raise InvalidArgument(f"{name}: {place} is {y.dtype}, which has no derivative")
        inputs, outputs = (
            sum(math.prod(x.shape) for x in xs) for xs in (traced.inputs, traced.result.nodes)
        )
        is_reverse = outputs < inputs or CustomVJP in traced.function.body.graph.op_types
        rows = (_by_rows if is_reverse else _by_columns)(traced)
        tensors: list[list[AnyTensor]] = [list(map(Tensor, row)) for row in rows]
        return traced.result.of([_as_asked(argnums, traced.per_argument(row)) for row in tensors])

    return derivatives


def _by_rows(traced: _Traced) -> list[list[Node]]:
    """For each output, its derivatives by each input, in reverse mode."""
    since, tape = node.next_serial(), traced.record()
    rows = _on_bases(lambda cotangents: traced.pull_back(tape, cotangents), tape.outputs)
    return [_failing_too(row, tape.outputs, since) for row in rows]


def _by_columns(traced: _Traced) -> list[list[Node]]:
    """The same in forward mode."""
    inputs = traced.inputs
    columns = _on_bases(lambda tangents: traced.push_forward(tangents)[1], inputs)

    def block(column: Node, x: Node) -> Node:
        axes, rank = range(len(column.shape)), len(x.shape)
        return node.cast(node.transpose(column, (*axes[rank:], *axes[:rank])), x.dtype)

    outputs = range(len(traced.result.nodes))
    return [
        [block(column[k], x) for column, x in zip(columns, inputs, strict=True)] for k in outputs
    ]


def _on_bases(
    linear: Callable[[list[Node | None]], list[Node]], spaces: Sequence[Node]
) -> list[list[Node]]:
    """For each of `spaces`, a linear function's results at its unit vectors, in its shape."""
    found = []
    for k, x in enumerate(spaces):
        size = math.prod(x.shape)
        ones = apply("equal", node.reshape(node.iota(size), (size, 1)), node.iota(size))
        basis = Value(node.reshape(node.cast(ones, accumulator(x.dtype)), (size, *x.shape)), True)

        def at(vector: Node, k: int = k) -> list[Node]:
            return linear([vector if n == k else None for n in range(len(spaces))])

        if size == 1:
            found.append(
                [
                    node.reshape(y, (*x.shape, *y.shape))
                    for y in at(node.full(1, x.shape, basis.dtype))
                ]
            )
            continue
        results = apply_in_lanes(closure(at, [basis]), [basis], size)
        found.append(
            [node.reshape(Lanes({}, size).spread(y), (*x.shape, *y.shape)) for y in results]
        )
    return found
