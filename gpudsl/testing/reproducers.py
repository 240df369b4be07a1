"""Writes a failing case as a Python script, which `replay` helps to run.

Names and paths that come from the user appear in the script only in string literals and comments.
"""

import base64
import contextlib
import pickle
import textwrap
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import gpudsl as gd
from gpudsl.base import records
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F64, is_float
from gpudsl.base.location import caller
from gpudsl.base.text import printable
from gpudsl.effects.program import GPU, Effect, errors_as_failures
from gpudsl.graph import primitives as p
from gpudsl.graph.compatibility import with_trusted_names
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.validation import validate
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.registry import name_of
from gpudsl.testing.cases import Case
from gpudsl.testing.judging import Tolerance

_MAX_LISTED = 300  # Elements. A larger array is written compressed.
_HEAD = """\
{imports}
import numpy as np
from numpy import inf, nan

import gpudsl as gd
from gpudsl import testing
"""


@errors_as_failures
def replay(graph: str, inputs: Sequence[Array], scalars: Sequence[np.generic] = ()) -> GPU[Any]:
    """The program that runs a graph from a reproducer, exactly as it is, to a list of arrays."""
    parsed = records.typed(Graph, records.parsed(graph))
    validate(parsed, [(x.shape, x.dtype) for x in inputs], [x.dtype for x in scalars])
    arrays = [np.array(x, order="C") for x in inputs]
    work = Frozen(with_trusted_names(parsed), arrays, list(scalars), [])
    return Effect(lambda session: session._run(lambda connection: connection.fetch(work)), caller())


def reproducer(
    case: Case, on: Interpreter, tolerance: Tolerance | None, fails: Callable[[GPU[Any]], bool]
) -> str:
    """The script: as array functions if it still `fails` so, and else as the serialised graph."""
    data = [f"x{k} = {_array(x)}" for k, x in enumerate(case.inputs)]
    data += [f"s{k} = {_array(np.asarray(x))}[()]" for k, x in enumerate(case.scalars)]
    body = "\n".join([*data, "", "", *_as_function(case)])
    names: dict[str, Any] = {}
    if "def f(" in body:
        exec(_HEAD.format(imports="import base64, zlib") + body, names)
    if "program" not in names or not fails(names["program"]):
        body = "\n".join([*data, "", *_as_graph(case)])
    limits = f", rtol={tolerance.rtol!r}, atol={tolerance.atol!r}" if tolerance else ""
    imported, target = _target(on)
    body += f"\non = {target}\ntesting.assert_agrees(program, on=on{limits})\n"
    modules = [f"import {x}\n" for x in ("base64", "pickle", "zlib") if f"{x}." in body]
    return (_HEAD.format(imports="".join(modules)) + imported + "\n" + body).lstrip()


def _array(x: Array) -> str:
    if x.size > _MAX_LISTED or not x.size:
        text = _blob(zlib.compress(x.tobytes()))
        return f"np.frombuffer(zlib.decompress({text}), gd.{x.dtype}).reshape({x.shape})"
    flat = [_number(value) for value in x.ravel()]
    listed = "\n    ".join(textwrap.wrap(", ".join(flat), 90))
    return f"np.array([{listed}], gd.{x.dtype}){f'.reshape({x.shape})' * (x.ndim != 1)}"


def _number(x: np.generic) -> str:
    if isinstance(x, np.complexfloating):
        return f"complex({_number(x.real)}, {_number(x.imag)})"
    if is_float(x.dtype) and x.dtype.type(float(str(x))) != x:
        return repr(cast(np.asarray(x), F64).item())
    return repr(float(str(x))) if is_float(x.dtype) else str(x)


def _blob(data: bytes) -> str:
    lines = textwrap.wrap(base64.b64encode(data).decode(), 90)
    return "base64.b64decode(\n" + "".join(f'    "{line}"\n' for line in lines) + ")"


def _target(on: Interpreter) -> tuple[str, str]:
    """An import statement, and the expression that gives `on` in the script."""
    kind, title = type(on), printable(type(on).__qualname__)
    if name := name_of(on):
        return "", repr(name)
    if kind.__module__.startswith("gpudsl.interpreters."):
        return f"from gpudsl.interpreters import {kind.__name__}\n", repr(on)
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        if kind.__module__ != "__main__":
            return "", f"pickle.loads({_blob(pickle.dumps(on))})  # {title}"
    return "", f"{on.name!r}  # No script can import {title}: make it here."


def _as_graph(case: Case) -> Iterator[str]:
    yield from (f"# {printable(line)}" for line in str(case.graph).split("\n"))
    text = records.dumped(case.graph).decode()
    yield from ["graph = (", *(f"    {text[k : k + 90]!r}" for k in range(0, len(text), 90)), ")"]
    xs, scalars = (
        ", ".join(f"{letter}{k}" for k in range(len(values)))
        for letter, values in (("x", case.inputs), ("s", case.scalars))
    )
    yield f"program = testing.replay(graph, [{xs}], [{scalars}])"


def _as_function(case: Case) -> list[str]:
    names, lines = list[str](), list[str]()
    for step in case.graph.steps:
        if isinstance(step.op, p.Input | p.Parameter):
            names.append(f"{'x' if isinstance(step.op, p.Input) else 's'}{step.op.index}")
        elif text := _expression(step, [names[k] for k in step.operands]):
            names.append(f"v{len(lines)}")
            lines.append(f"    {names[-1]} = {text}")
        else:
            return []
    given = ", ".join(name for name in dict.fromkeys(names) if name[0] != "v")
    results = ", ".join(names[k] for k in case.graph.outputs)
    ending = [f"    return {results}", "", "", f"program = gd.jit(f).program({given})"]
    return [f"def f({given}):", *lines, *ending]


def _expression(step: Step, xs: list[str]) -> str | None:
    """The step as a call of a public function on the variables `xs`, if there is one."""
    op, _, shape, dtype = step
    match op:
        case p.Constant():
            return f"gd.asarray(gd.{dtype}({_number(op.value(dtype))}))"
        case p.Iota():
            return f"gd.arange({shape[0]})"
        case p.Map("cast"):
            return f"gd.astype({xs[0]}, gd.{dtype})"
        case p.Map(name) if hasattr(gd, name):
            return f"gd.{name}({', '.join(xs)})"
        case p.Reshape():
            return f"gd.reshape({xs[0]}, {shape})"
        case p.Broadcast():
            return f"gd.broadcast_to({xs[0]}, {shape})"
        case p.Transpose(axes):
            return f"gd.permute_dims({xs[0]}, {axes})"
        case p.Slice(starts, steps):
            ends = [a + by * n for a, by, n in zip(starts, steps, shape, strict=True)]
            parts = zip(starts, ("" if x < 0 else x for x in ends), steps, strict=True)
            return f"{xs[0]}[{', '.join('{}:{}:{}'.format(*part) for part in parts)}]"
        case p.Reduce(monoid, axes):
            wide = f", dtype=gd.{dtype}" if monoid in ("sum", "prod") else ""
            axis = axes[0] if len(axes) == 1 else axes
            return f"gd.{monoid}({xs[0]}, axis={axis}, keepdims=True{wide})"
        case p.Scan("sum" | "prod" as monoid, axis):
            return f"gd.cumulative_{monoid}({xs[0]}, axis={axis}, dtype=gd.{dtype})"
        case p.Sort():
            return f"gd.argsort({xs[0]})"
        case p.Gather(axis):
            return f"{xs[0]}[{':, ' * axis}{xs[1]}]"
        case p.Call("matmul"):
            return f"{xs[0]} @ {xs[1]}"
        case p.Call("softmax"):
            return f"gd.nn.softmax({xs[0]})"
    return None
