"""`load`, `serialize` and `deserialize`: a saved function is callable without its source."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpudsl.aot import bundles, functions, signatures
from gpudsl.aot.entries import Entry
from gpudsl.aot.libraries import Library
from gpudsl.base.errors import InvalidArgument, InvalidShape, require
from gpudsl.base.location import in_scope, joined, open_path, scope_of
from gpudsl.effects.jit import Jitted
from gpudsl.effects.results import GPUResult, attempted
from gpudsl.graph import node
from gpudsl.graph.primitives import Input, Parameter
from gpudsl.runtime.session import DEFAULT_PREFERENCE, Target, session_for
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import Arguments, ArrayReader, Dynamic, Static, flatten_arguments
from gpudsl.tracing.trace import Trace


class Loaded(Jitted[Callable[..., Any]]):
    """What `load` gives: like a `jit` function, for the signatures that were saved.

    `loaded[name]` is one entry of a bundle, and iterating gives their names. A bundle with a single
    entry can also be called as it is.
    """

    def __init__(self, library: Library, name: str | None, on: Target | None) -> None:
        def inline(*args: Any, **kwargs: Any) -> Any:
            return self._inline(args, kwargs)

        names = list(library.entries) if name is None else [name]
        inline.__name__ = "".join(filter(str.isprintable, ", ".join(names)))
        super().__init__(inline, on, ())
        self._library, self._name = library, name
        self._signature, self._first = library.entries[names[0]]
        self._leaves = list(functions.leaves(self._signature.arguments))
        self._has_fast_paths = functions.Fixed not in map(type, self._leaves)
        self._entries = {x: Loaded(library, x, on) for x in names} if len(names) > 1 else {}

    def __getitem__(self, name: str) -> "Loaded":
        """The entry with this name. Raises `InvalidArgument` if there is none."""
        if not (isinstance(name, str) and name in self):
            raise InvalidArgument(f"there is no entry {name!r}; there are: {self.fn.__name__}")
        return self._entries.get(name, self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries or [self._signature.name])

    @property
    def dims(self) -> dict[str, tuple[int, ...]]:
        """The lengths that each `Dim` of this entry may have, by its name."""
        self._require_one_entry()
        return dict(self._signature.dims)

    def __reduce__(self) -> Any:
        return Loaded, (self._library, self._name, self._on)

    def __repr__(self) -> str:
        arguments = "" if self._entries else signatures.describe(self._signature.arguments)
        return f"<loaded {self.fn.__name__}{arguments}>"

    def _anywhere(self) -> "Loaded":
        """A copy with no target, so that its `program` runs on that of the enclosing program."""
        return Loaded(self._library, self._name, None)

    def _require_one_entry(self) -> None:
        if self._entries:
            raise InvalidArgument(
                f"this bundle has the entries {self.fn.__name__}: "
                f"choose one, as in loaded[{self._signature.name!r}]"
            )

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        self._require_one_entry()
        wanted, names = self._signature.arguments.items, self._signature.parameters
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
            if not signatures.fits(leaf, found):
                is_shape = isinstance(found, functions.Array) and found[1:] == leaf[1:]
                is_static = isinstance(kind, Static)
                what = type(value).__name__ if is_static else signatures.describe(found)
                message = f"{path} must be {signatures.describe(leaf)}, not {what}"
                raise InvalidShape(message) if is_shape else InvalidArgument(message)
        self._variant(arguments.kinds, [path for path, _ in given])
        return arguments

    def _variant(self, kinds: Sequence[Dynamic | Static], paths: Sequence[str]) -> int:
        """The number of the variant for arguments that fit but for the lengths of their `Dim`s."""
        shapes = [kind.shape if isinstance(kind, Dynamic) else () for kind in kinds]
        arrays = zip(self._leaves, shapes, paths, strict=True)
        return self._first + signatures.combination(self._signature, arrays)

    def _trace(self, arguments: Arguments) -> Trace:
        return self._library.trace(self._variant(arguments.kinds, [""] * len(self._leaves)))

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Applies the saved graph to tensors, by adding its steps to their graph."""
        given, arrays = self._match(args, kwargs), []
        for index, (leaf, (path, value)) in enumerate(zip(self._leaves, given, strict=True)):
            if isinstance(leaf, functions.Varying):
                given[index] = path, Tensor(x := node_of(value))
                if not signatures.fits(leaf, found := functions.Array(x.shape, x.dtype)):
                    wanted, what = signatures.describe(leaf), signatures.describe(found)
                    message = f"{path} must be {wanted}, not {what}"
                    raise (InvalidShape if x.dtype == leaf.dtype else InvalidArgument)(message)
                arrays.append((leaf, x.shape, path))
        saved = self._library.trace(self._first + signatures.combination(self._signature, arrays))
        graph, inputs, scalars, lines = saved.frozen
        nodes: list[node.Node] = []
        for step_id, (op, operands, shape, dtype) in enumerate(graph.steps):
            if not isinstance(op, Input | Parameter):
                nodes.append(node.Node(op, tuple(nodes[x] for x in operands), shape, dtype))
                nodes[-1].where = _inlined(lines[step_id]) if step_id < len(lines) else None
                continue
            source = (inputs if isinstance(op, Input) else scalars)[op.index]
            if isinstance(source, int):
                path, value = given[source]
                nodes.append(node_of(np.float64(value) if type(value) is float else value))
                fits = (nodes[-1].shape, nodes[-1].dtype) == (shape, dtype)
                require(fits, f"{path} must be {graph.steps[step_id].kind}")
            else:
                nodes.append(node.leaf(source))
        return saved.result([Tensor(nodes[step_id]) for step_id in graph.outputs])


def _inlined(line: node.Line) -> node.Line:
    """A saved line, with its scope within those that are open."""
    where = node.line_of(line)
    where = where and in_scope(where, joined(open_path(), scope_of(where)))
    if isinstance(line, node.Site):
        return node.Site(where, [list(map(_inlined, body)) for body in line.bodies])
    return where


def load(
    path: str | os.PathLike[str] | bundles.Bundle, on: Target | None = None
) -> GPUResult[Loaded]:
    """The functions in a bundle. **A bundle holds native code: trust it as you would a program.**

    It runs `on` a target, by default on the one that it was built for or else the usual ones. Where
    what was built does not suit the device, it is compiled from the graph. Large arrays are mapped
    from the file, so replace that by renaming another to it, as `Bundle.save` does.
    """

    def loaded() -> Loaded:
        bundle = path if isinstance(path, bundles.Bundle) else bundles.read(path)
        library, built_for = Library(bundle), bundle.manifest["target"]
        first = {"hip": "opencl"}.get(built_for, built_for)
        target = list(dict.fromkeys([first, *DEFAULT_PREFERENCE])) if on is None else on
        session_for(target)
        return Loaded(library, None, target)

    return attempted(loaded)


def serialize(f: Callable[..., Any], *specs: Any) -> GPUResult[bytes]:
    """`f`, traced for these arguments, as JSON. It holds no machine code."""

    def text() -> bytes:
        is_entry = any(isinstance(x, Entry) for x in (f, *specs))
        require(not is_entry, "serialize takes one function and its specs: an Entry is for build")
        function, frozen = functions.traced(f, specs)
        functions.read(functions.written(function))  # So nothing is saved that would not open.
        return functions.written(functions.with_data(function, frozen))

    return attempted(text)


def deserialize(data: bytes | str, on: Target | None = None) -> GPUResult[Loaded]:
    """The function in what `serialize` gave. Every part of it is checked."""

    def loaded() -> Loaded:
        is_text = isinstance(data, bytes | str)
        require(is_text, f"deserialize takes bytes, not {type(data).__name__}")
        text = data if isinstance(data, bytes) else data.encode(errors="replace")
        return Loaded(Library(functions.read(text)), None, on)

    return attempted(loaded)
