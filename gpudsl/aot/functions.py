"""The serialised form of a traced function, and its reader, which validates all that it reads."""

from __future__ import annotations

import inspect
import keyword
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from gpudsl.base import records, trees
from gpudsl.base.dtypes import F64, DType
from gpudsl.base.errors import InvalidArgument, InvalidShape, Unsupported, require
from gpudsl.base.location import caller, saved_line
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.compatibility import with_trusted_names
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, Shape, Step, bodies_of
from gpudsl.graph.node import MAX_RANK, Line, Site, check_size, line_at
from gpudsl.graph.primitives import Input, Parameter, Run
from gpudsl.graph.validation import validate
from gpudsl.runtime.borrowing import read_array
from gpudsl.runtime.residents import on_host
from gpudsl.tracing.arguments import Static
from gpudsl.tracing.placeholders import ESCAPED
from gpudsl.tracing.trace import OUTPUT, trace, traceable

# Version 2 adds attributes, several results and any name to `Call`. A version 1 file is migrated by
# giving each call the default, no attributes, as `records` does for any absent field.
VERSION = 2
MOST_TREE_DEPTH = 100  # Of the containers in the arguments or the result.
MOST_BYTES, MOST_STEPS = 64 << 20, 200_000
_FLOAT = re.compile(r"-?(inf|nan|[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?)")


class Array(NamedTuple):
    """An array argument."""

    shape: Shape
    dtype: DType


class Varying(NamedTuple):
    """An array argument with the names of `Dim`s among its lengths. Only a signature has one."""

    shape: tuple[int | str, ...]
    dtype: DType


class Number(NamedTuple):
    """An argument that is a NumPy scalar, or if it is `weak` a Python float."""

    dtype: DType
    weak: bool


class Fixed(NamedTuple):
    """A part of the arguments or of the result that was a constant when it was traced."""

    value: bool | int | str | Real | None


class Real(NamedTuple):
    """A Python float, as `repr` spells it."""

    text: str


class Output(NamedTuple):
    """The graph's next output."""


class Items(NamedTuple):
    """A container. A `record` was a named tuple or a dataclass, and has its `name`."""

    kind: Literal["tuple", "list", "dict", "record"]
    name: str
    keys: tuple[int | str, ...]
    items: tuple[Tree, ...]


Tree: TypeAlias = Array | Varying | Number | Fixed | Output | Items


class Captured(NamedTuple):
    """An array that the function holds. In a bundle its `data` is a member of its own."""

    shape: Shape
    dtype: DType
    data: bytes | None


class Nested(NamedTuple):
    """The line of a loop or a branch, and those of the steps in each of its bodies."""

    where: str | None
    bodies: tuple[tuple[Nested | str | None, ...], ...]


class Function(NamedTuple):
    """The root record. An int in `inputs` or `scalars` is the number of a leaf of `arguments`."""

    version: int
    name: str
    parameters: tuple[str, ...]
    arguments: Items
    result: Tree
    graph: Graph
    inputs: tuple[int | Captured, ...]
    scalars: tuple[int, ...]
    lines: tuple[Nested | str | None, ...]


def leaves(tree: Tree) -> Iterator[Tree]:
    """The leaves of `tree`, from left to right."""
    if isinstance(tree, Items):
        for item in tree.items:
            yield from leaves(item)
    else:
        yield tree


def traced(f: Callable[..., Any], specs: tuple[Any, ...]) -> tuple[Function, Frozen]:
    """`f` traced for `specs`: its serialisable form, and its trace.

    That has no folders in its lines, and no data in its arrays.
    """
    (frozen, structure, results, _), arguments = trace(f, specs, read_array)
    fn = traceable(f).fn
    graph, inputs, scalars, lines = frozen
    for path, (op, _, _, _), _ in graph.nested(calls=True):
        if isinstance(op, Run) and any(isinstance(x, s.Extern) for x in op.program.statements()):
            raise Unsupported("a function that calls C cannot be saved", where=line_at(lines, path))
    require(all(isinstance(item, int) for item in scalars), ESCAPED)
    given = (argument(kind) for kind in arguments.kinds)
    both = _tree(arguments.structure, given)
    assert isinstance(both, Items)
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # A built-in that does not declare its parameters.
        parameters = []
    names = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
    if Run in graph.op_types:  # A kernel's statements have lines of their own.
        graph = records.typed(Graph, _without_folders(records.plain(graph)))
    # The line that asked for the trace is no part of the function.
    sources = {Input: inputs, Parameter: scalars}
    asked = {caller()} | {
        line
        for (op, _, _, _), line in zip(graph.steps, lines, strict=True)
        if isinstance(op, Input | Parameter) and isinstance(sources[type(op)][op.index], int)
    }
    function = Function(
        VERSION,
        getattr(fn, "__name__", "function"),
        tuple(names) if len(names) >= len(specs) else (),
        both.items[0],  # type: ignore[arg-type]
        _tree(structure, (Output() if x is OUTPUT else _fixed(x) for x in results)),
        Graph(graph.steps, graph.outputs),
        tuple(x if isinstance(x, int) else Captured(x.shape, x.dtype, None) for x in inputs),
        tuple(scalars),
        tuple(_line(item, asked) for item in lines),
    )
    check(function)
    return function, frozen


def with_data(function: Function, frozen: Frozen) -> Function:
    """`function` with the bytes of the arrays that its trace has captured."""
    inputs = (
        x._replace(data=on_host(source, copy=False).tobytes()) if isinstance(x, Captured) else x
        for x, source in zip(function.inputs, frozen.inputs, strict=True)
    )
    return function._replace(inputs=tuple(inputs))


def argument(kind: Any) -> Tree:
    """The saved form of one leaf of the arguments."""
    if isinstance(kind, Static):
        values, structure = trees.flatten(kind.value)
        require(len(structure) == 1, "a static argument that is saved must be a single value")
        return _fixed(values[0])
    require(kind.storage == kind.dtype, "give a Spec in place of a packed tensor")
    return Number(kind.dtype, kind.is_weak) if kind.is_scalar else Array(kind.shape, kind.dtype)


def _fixed(value: object) -> Fixed:
    if type(value) is float:
        return Fixed(Real(repr(value)))
    if value is None or type(value) in (bool, int, str):
        return Fixed(value)  # type: ignore[arg-type]
    raise Unsupported(f"a {type(value).__name__} cannot be saved as an argument or a result")


def _tree(structure: trees.Structure, given: Iterator[Tree]) -> Tree:
    stack: list[Tree] = []
    for entry in structure:
        if entry is None:
            stack.append(next(given))
            continue
        start, (kind, keys) = len(stack) - entry.length, container(entry.kind, entry.labels)
        if not all(type(key) in (int, str) for key in keys):
            raise Unsupported(f"the keys of a dict that is saved are strings or ints, not {keys}")
        items = tuple(stack[len(stack) - len(keys) if keys else start :])
        stack[start:] = [Items(kind, entry.kind.__name__ * (kind == "record"), keys, items)]
    return stack[0]


def container(kind: type, labels: Any) -> tuple[Any, tuple[Any, ...]]:
    """The `kind` and `keys` of the `Items` for a container of a tree."""
    if issubclass(kind, dict):
        return "dict", labels[1]
    if kind is tuple or kind is list:
        return kind.__name__, ()
    if not (hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")):
        raise Unsupported(f"a {kind.__name__} cannot be saved as an argument or a result")
    return "record", labels[0] if labels else kind._fields  # type: ignore[attr-defined]


def _line(line: Line, asked: set[Line]) -> Nested | str | None:
    if isinstance(line, Site):
        bodies = tuple(tuple(_line(item, asked) for item in body) for body in line.bodies)
        return Nested(line.where and saved_line(line.where), bodies)
    return saved_line(line) if line and line not in asked else None


def _without_folders(data: Any) -> Any:
    if isinstance(data, dict):
        return {
            k: os.path.basename(x) if k == "where" else _without_folders(x) for k, x in data.items()
        }
    return [_without_folders(item) for item in data] if isinstance(data, list) else data


def without_data(function: Function) -> Function:
    """`function` without the bytes of its captured arrays."""
    inputs = (x._replace(data=None) if isinstance(x, Captured) else x for x in function.inputs)
    return function._replace(inputs=tuple(inputs))


def written(function: Function) -> bytes:
    """The JSON text of `function`."""
    text = records.dumped(function)
    require(len(text) <= MOST_BYTES, f"its text would be over {MOST_BYTES:,} bytes")
    return text


def read(text: bytes) -> Function:
    """The function in `text`. Raises `InvalidArgument`, or `Unsupported` for a later version."""
    require(len(text) <= MOST_BYTES, f"a serialised function has at most {MOST_BYTES:,} bytes")
    require(text.count(b'"Step"') <= MOST_STEPS, f"a graph has at most {MOST_STEPS:,} steps")
    return checked(records.parsed(text))


def checked(data: Any) -> Function:
    """Like `read`, from parsed JSON."""
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is int and version > VERSION:
        raise Unsupported(
            f"this function is in format {version}, and this gpudsl reads up to {VERSION}"
        )
    try:
        function = records.typed(Function, data)
        check(function)
        return function._replace(version=VERSION, graph=with_trusted_names(function.graph))
    except RecursionError:
        raise InvalidArgument("this serialised function is nested too deep") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"this is not a valid serialised function: {error.message}") from None


def with_trusted_calls(function: Function) -> Function:
    """`with_trusted_names` of its graph. That is quick if equal operations are one object."""
    graph = function.graph
    for step in {id(x.op): x for x in graph.steps if bodies_of(x.op)}.values():
        steps = [Step(Input(k), (), *graph.steps[x].type) for k, x in enumerate(step.operands)]
        alone = Graph((*steps, step._replace(operands=tuple(range(len(steps))))), ())
        if with_trusted_names(alone) is not alone:
            return function._replace(graph=with_trusted_names(graph))
    return function


def check(function: Function) -> None:
    """Raises `InvalidArgument` unless a function, whose fields have their types, is valid."""
    require(1 <= function.version <= VERSION, f"there is no format {function.version}")
    count = sum(1 for _ in function.graph.nested())
    require(count <= MOST_STEPS, f"a graph has at most {MOST_STEPS:,} steps")
    check_tree(function.arguments, (Array, Number, Fixed))
    check_tree(function.result, (Output, Fixed))
    require(function.arguments.kind == "tuple", "its arguments are not a tuple")
    outputs = sum(isinstance(item, Output) for item in leaves(function.result))
    require(outputs == len(function.graph.outputs), "its result and its outputs differ in number")
    given = dict(enumerate(leaves(function.arguments)))
    inputs = [given.get(item) if isinstance(item, int) else item for item in function.inputs]
    arrays = [item for item in inputs if isinstance(item, Array | Captured)]
    numbers = [x for x in map(given.get, function.scalars) if isinstance(x, Number)]
    fits = (len(arrays), len(numbers)) == (len(inputs), len(function.scalars))
    require(fits, "an input is not an argument of its kind")
    for item in (x for x in arrays if isinstance(x, Captured)):
        _check_shape(item.shape, item.dtype)
        size = math.prod(item.shape) * item.dtype.itemsize
        require(item.data is None or len(item.data) == size, "an array's data has the wrong size")
    validate(function.graph, [x[:2] for x in arrays], [x.dtype for x in numbers])
    ops = [step.op for step in function.graph.steps]
    for kind, wanted in ((Input, len(arrays)), (Parameter, len(numbers))):
        used = [item.index for item in ops if isinstance(item, kind)]
        require(set(used) == set(range(wanted)), "an input is never read")
    require(len(used) == len(numbers), "a scalar is read by two steps")


def _check_shape(shape: Shape, dtype: DType) -> None:
    require(len(shape) <= MAX_RANK and min(shape, default=0) >= 0, "a shape is impossible")
    try:
        check_size(shape, dtype)
    except InvalidShape as error:
        raise InvalidArgument(error.message) from None


def check_tree(tree: Tree, allowed: tuple[type, ...], depth: int = 0) -> None:
    """Raises `InvalidArgument` unless `tree` is valid, and has only `allowed` kinds of leaf."""
    require(depth <= MOST_TREE_DEPTH, f"a tree is nested more than {MOST_TREE_DEPTH} deep")
    require(isinstance(tree, (Items, *allowed)), f"a {type(tree).__name__} is out of place")
    match tree:
        case Array(shape, dtype):
            _check_shape(shape, dtype)
        case Number(dtype, weak):
            require(dtype == F64 or not weak, "a Python float is a float64")
        case Fixed(Real(text)):
            require(bool(_FLOAT.fullmatch(text)), "a float is misspelt")
        case Items(kind, name, keys, items):
            count = len(items) if kind in ("dict", "record") else 0
            require(len(set(keys)) == len(keys) == count, "a container's keys do not fit")
            for word in (name, *keys) if kind == "record" else ():
                is_name = isinstance(word, str) and word.isidentifier()
                require(is_name and not keyword.iskeyword(str(word)), "a record has a bad name")
            for item in items:
                check_tree(item, allowed, depth + 1)
