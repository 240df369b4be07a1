"""`load`, `serialize` and `deserialize`: a saved function is callable without its source."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.aot import bundles, functions, signatures
from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, InvalidShape, require
from gpudsl.effects.jit import Jitted
from gpudsl.effects.results import GPUResult, attempted
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.primitives import Input, Parameter
from gpudsl.runtime.prebuilt import Built, BuiltGraph
from gpudsl.runtime.session import DEFAULT_PREFERENCE, Target, session_for
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import Arguments, ArrayReader, Static, flatten_arguments
from gpudsl.tracing.trace import Trace


class Loaded(Jitted[Callable[..., Any]]):
    """What `load` gives: like a `jit` function, for the one signature that was saved."""

    def __init__(
        self, function: functions.Function, built: Built | None, on: Target | None
    ) -> None:
        def inline(*args: Any, **kwargs: Any) -> Any:
            return self._inline(args, kwargs)

        inline.__name__ = "".join(filter(str.isprintable, function.name))
        super().__init__(inline, on, ())
        self._function, self._built, graph = function, built, function.graph
        self._leaves = list(functions.leaves(function.arguments))
        self._has_fast_paths = functions.Fixed not in map(type, self._leaves)
        frozen = Frozen(
            graph if built is None else BuiltGraph(graph.steps, graph.outputs, built),
            [x if isinstance(x, int) else _data(x) for x in function.inputs],
            list(function.scalars),
            list(map(_line, function.lines)),
        )
        leaves, structure = trees.flatten(signatures.template(function.result))
        self._saved = Trace(frozen, structure, leaves)

    def __reduce__(self) -> Any:
        return Loaded, (self._function, self._built, self._on)

    def __repr__(self) -> str:
        return f"<loaded {self.fn.__name__}{signatures.describe(self._function.arguments)}>"

    def _anywhere(self) -> "Loaded":
        """A copy with no target, so that its `program` runs on that of the enclosing program."""
        return Loaded(self._function, self._built, None)

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        wanted, names = self._function.arguments.items, self._function.parameters
        named = names[len(args) : len(wanted)]
        if len(args) + len(kwargs) != len(wanted) or set(kwargs) != set(named):
            raise InvalidArgument(
                f"{self.fn.__name__} takes {len(wanted)} argument(s), {list(names[: len(wanted)])},"
                f" and was given {len(args)} by position and {list(kwargs) or 'none'} by name"
            )
        values = [*args, *(kwargs[name] for name in named)]
        paths = [*names, *(f"argument {k}" for k in range(len(names), len(values)))]
        triples = zip(wanted, values, paths, strict=False)
        return [leaf for triple in triples for leaf in signatures.match_leaves(*triple)]

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], read: ArrayReader
    ) -> Arguments:
        given = self._match(args, kwargs)
        values = (
            np.asarray(x) if isinstance(leaf, functions.Array) and isinstance(x, np.generic) else x
            for leaf, (_, x) in zip(self._leaves, given, strict=True)
        )
        arguments = flatten_arguments(tuple(values), {}, read)
        is_flat = len(arguments.kinds) == len(given)
        require(is_flat, f"{self.fn.__name__} was given a container for an array")
        for leaf, kind, (path, value) in zip(self._leaves, arguments.kinds, given, strict=True):
            if isinstance(leaf, functions.Fixed):
                continue
            found = functions.Fixed(None) if isinstance(kind, Static) else functions.argument(kind)
            if type(found) is not type(leaf) or found != leaf:
                is_shape = isinstance(found, functions.Array) and found[1:] == leaf[1:]
                is_static = isinstance(kind, Static)
                what = type(value).__name__ if is_static else signatures.describe(found)
                message = f"{path} must be {signatures.describe(leaf)}, not {what}"
                raise InvalidShape(message) if is_shape else InvalidArgument(message)
        return arguments

    def _trace(self, arguments: Arguments) -> Trace:
        return self._saved

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Applies the saved graph to tensors, by adding its steps to their graph."""
        given, (graph, inputs, scalars, lines) = self._match(args, kwargs), self._saved.frozen
        nodes: list[node.Node] = []
        for step_id, (op, operands, shape, dtype) in enumerate(graph.steps):
            if not isinstance(op, Input | Parameter):
                nodes.append(node.Node(op, tuple(nodes[x] for x in operands), shape, dtype))
                nodes[-1].where = lines[step_id] if step_id < len(lines) else None
                continue
            source = (inputs if isinstance(op, Input) else scalars)[op.index]
            if isinstance(source, int):
                path, value = given[source]
                nodes.append(node_of(np.float64(value) if type(value) is float else value))
                fits = (nodes[-1].shape, nodes[-1].dtype) == (shape, dtype)
                require(fits, f"{path} must be {graph.steps[step_id].kind}")
            else:
                nodes.append(node.leaf(source))
        return self._saved.result([Tensor(nodes[step_id]) for step_id in graph.outputs])


def _data(captured: functions.Captured) -> node.HostData:
    shape, dtype, data = captured
    is_complete = data is not None and len(data) == math.prod(shape) * dtype.itemsize
    require(is_complete, "the data of an array that the function holds is missing")
    return node.HostData(np.frombuffer(data or b"", dtype).reshape(shape).copy())


def _line(line: functions.Nested | str | None) -> node.Line:
    if isinstance(line, functions.Nested):
        return node.Site(line.where, [list(map(_line, body)) for body in line.bodies])
    return line


def load(
    path: str | os.PathLike[str] | bundles.Bundle, on: Target | None = None
) -> GPUResult[Loaded]:
    """The function in a bundle. **A bundle holds native code: trust it as you would a program.**

    It runs `on` a target, by default on the one that it was built for or else the usual ones. Where
    what was built does not suit the device, it is compiled from the graph.
    """

    def loaded() -> Loaded:
        bundle = path if isinstance(path, bundles.Bundle) else bundles.read(path)
        function, built = bundles.unpack(bundle)
        first = {"hip": "opencl"}.get(built.target, built.target)
        target = list(dict.fromkeys([first, *DEFAULT_PREFERENCE])) if on is None else on
        session_for(target)
        return Loaded(function, built, target)

    return attempted(loaded)


def serialize(f: Callable[..., Any], *specs: Any) -> GPUResult[bytes]:
    """`f`, traced for these arguments, as JSON. It holds no machine code."""
    return attempted(lambda: functions.written(functions.traced(f, specs)[0]))


def deserialize(data: bytes | str, on: Target | None = None) -> GPUResult[Loaded]:
    """The function in what `serialize` gave. Every part of it is checked."""

    def loaded() -> Loaded:
        is_text = isinstance(data, bytes | str)
        require(is_text, f"deserialize takes bytes, not {type(data).__name__}")
        text = data if isinstance(data, bytes) else data.encode(errors="replace")
        return Loaded(functions.read(text), None, on)

    return attempted(loaded)
