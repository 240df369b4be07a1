"""`stop_gradient`, `checkpoint` and `custom_vjp`: the controls over differentiation."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from gpudsl.base import signals
from gpudsl.base.dtypes import is_inexact
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.location import caller
from gpudsl.base.trees import describe
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor.host import is_array_like
from gpudsl.tensor.tensor import Tensor
from gpudsl.transforms.functions import Tensors, call, data_in, tensors_only, wrapping
from gpudsl.transforms.ops.markers import STOP_GRADIENT, Checkpoint, CustomVJP, zeros_like
from gpudsl.transforms.replay import Closure, blaming, closure, enclosed, placeholder

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# The rules that are being traced only to find what they capture. A rule may call its own function.
_PROBING: ContextVar[tuple[object, ...]] = ContextVar("probing")
# Closures of one function may nest, each with its own captures. More than this may be a recursion.
_MOST_ALIKE = 4


def stop_gradient(x: T) -> T:
    """A tree of tensors as it is, but with no derivative passing through it."""
    given = data_in(x)
    return given.of([STOP_GRADIENT.of(y) if is_inexact(y.dtype) else y for y in given.nodes])  # type: ignore[no-any-return]


def checkpoint(f: F) -> F:
    """`f`, of which reverse mode keeps only the arguments, and computes all else again.

    It trades time for memory. The results and their derivatives stay the same.
    """

    @wrapping("checkpoint", f)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        since = node.next_serial()
        result = tensors_only(call(f, args, kwargs))
        return result.of(enclosed(result.nodes, (), since).as_region(Checkpoint))

    return recomputed  # type: ignore[return-value]


def custom_vjp(f: F, backward: Callable[[tuple[Any, ...], Any, Any], Sequence[Any]]) -> F:
    """`f`, with `backward(primals, output, cotangent)` as its derivative.

    `primals` is the tuple of arguments, and `cotangent` a tree like `output`. `backward` gives a
    tuple with a cotangent for each argument, in which None is zero. Forward mode uses its
    transpose. A tensor that `f` captures is differentiated through the body of `f`.
    """
    wrapping("custom_vjp", backward)

    @wrapping("custom_vjp", f)
    def customised(*args: Any, **kwargs: Any) -> Any:
        required, (args, kwargs) = len(args), _by_position(f, args, kwargs)
        given = [Tensors(x, f"argument {k}", _is_tensor_or_array) for k, x in enumerate(args)]
        since = node.next_serial()
        leaves = [list(map(placeholder, x.nodes)) for x in given]
        returned = call(f, list(map(Tensors.of, given, leaves)), kwargs)
        result = data_in(returned, "the result", is_argument=False)
        body, captured = enclosed(result.nodes, [x for nodes in leaves for x in nodes], since)
        inputs = [x for tree in given for x in tree.nodes]
        rule = _Rule(backward, given, required, result, caller(), len(inputs) + len(captured))
        rule = rule.probed()
        op = partial(CustomVJP, backward=rule, arguments=len(inputs))
        return result.of(Closure(body, [*captured, *rule.captured]).as_region(op, *inputs))

    return customised  # type: ignore[return-value]


def _is_tensor_or_array(x: object) -> bool:
    """Python numbers and lists are constants, which the function may branch on."""
    return isinstance(x, Tensor) or (type(x) is not list and is_array_like(x))


def _code_of(f: object) -> object:
    return getattr(f, "__code__", type(f))


def _by_position(f: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments and their defaults, by position where they can be."""
    try:
        bound = inspect.signature(f).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs  # The call itself says what is wrong.
    bound.apply_defaults()
    return bound.args, bound.kwargs


@dataclass(frozen=True, eq=False)
class _Rule:
    """The user's `backward` as a function of nodes, for one call of its function.

    By the time that it is needed, a loop or a transformation may have replaced the tensors that it
    has `captured`. So they are operands of the call, from number `first_captured` on.
    """

    backward: Callable[..., Any]
    arguments: list[Tensors]
    required: int  # Those after so many were not given by position, and need no cotangent.
    result: Tensors
    where: str | None
    first_captured: int
    captured: Sequence[Node] = ()

    def probed(self) -> "_Rule":
        """With `captured` found, by a trace. If that fails, so will the trace that is used."""
        alike = [x for x in _PROBING.get(()) if _code_of(x) is _code_of(self.backward)]
        if len(alike) >= _MOST_ALIKE or any(x is self.backward for x in alike):
            return self
        token = _PROBING.set((*_PROBING.get(()), self.backward))
        try:
            return replace(self, captured=self.traced().captured)
        except Exception as error:
            signals.reraise(error)
            return self
        finally:
            _PROBING.reset(token)

    def __call__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Sequence[Node]
    ) -> list[Node]:
        body, captured = self.traced()
        now = dict(zip(self.captured, inputs[self.first_captured :], strict=False))
        primals = inputs[: sum(len(x.nodes) for x in self.arguments)]
        return body(*primals, *outputs, *cotangents, *(now.get(x, x) for x in captured))

    def traced(self) -> Closure:
        def on_nodes(*nodes: Node) -> list[Node]:
            rest = iter(nodes)
            *primals, output, cotangent = (x.of([next(rest) for _ in x.nodes]) for x in trees)
            found = call(self.backward, (tuple(primals), output, cotangent), {})
            with blaming(self.where):
                try:
                    return self.checked(found)
                except GPUError as error:
                    raise error._relocated(self.where) from None

        trees = *self.arguments, self.result, self.result
        return closure(on_nodes, [x for tree in trees for x in tree.nodes])

    def checked(self, found: Any) -> list[Node]:
        if isinstance(found, tuple | list) and len(found) >= self.required:
            needs = [k for k, x in enumerate(self.arguments) if k >= len(found) and x.nodes]
            found = found if needs else [*found, *[None] * (len(self.arguments) - len(found))]
        if not (isinstance(found, tuple | list) and len(found) == len(self.arguments)):
            raise InvalidArgument(
                f"custom_vjp: backward must give a tuple of {len(self.arguments)}, with a "
                f"cotangent or None for each argument, not {describe(found)}"
            )
        return [
            cotangent if cotangent and is_inexact(x.dtype) else zeros_like(x)
            for tree, given in zip(self.arguments, found, strict=True)
            for x, cotangent in zip(
                tree.nodes, tree.matching("custom_vjp", given, "its cotangent"), strict=True
            )
        ]
