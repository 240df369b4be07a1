"""The entries of an opened bundle or serialised function. Each variant is read at its first use."""

import hashlib
import math
from collections.abc import Hashable, Iterator

import numpy as np

from gpudsl.aot import bundles, functions, signatures
from gpudsl.aot.archives import ARRAYS, Buffer, Members
from gpudsl.aot.bundles import Bundle
from gpudsl.aot.functions import Captured, Function
from gpudsl.base import trees
from gpudsl.base.errors import require
from gpudsl.base.location import loaded_line
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph
from gpudsl.runtime.prebuilt import BuiltGraph
from gpudsl.tracing.guards import Guard
from gpudsl.tracing.trace import Trace


class _FileGuard(Guard):
    """Keeps a call off its fast path once the file that its arrays are mapped from has changed."""

    def __init__(self, members: Members) -> None:
        super().__init__()
        self._members = members

    def holds(self) -> bool:
        return self._members.is_untouched()


class Library:
    """The traces of a bundle's variants. They share their arrays, so a device has each once.

    Attributes:
        entries: Each signature by its name, with the number of its first variant.
    """

    def __init__(self, source: Bundle | Function) -> None:
        self.source = source
        self._traces: dict[int, Trace] = {}
        self._arrays: dict[Hashable, node.HostData] = {}
        if isinstance(source, Bundle):
            self._members, self._built = bundles.members_of(source), bundles.built_in(source)
            found = bundles.signatures_in(source)
        else:
            self._members, self._built, found = Members({}), None, (signatures.of(source),)
        self.entries = {pair[0].name: pair for pair in bundles.numbered(found)}
        self._guard = _FileGuard(self._members)
        self._code_digest = self._hash_code()
        if len(found) == 1 and not found[0].dims:  # Then whatever is wrong shows at once.
            self.trace(0)

    def __reduce__(self) -> tuple[object, ...]:
        return Library, (self.source,)

    def trace(self, number: int) -> Trace:
        """The variant with this number. Raises `InvalidArgument` if its file was overwritten."""
        buffers = self._members.buffers()
        if (found := self._traces.get(number)) is None:
            found = self._traces.setdefault(number, self._read(number, buffers))
        return found

    def _hash_code(self) -> bytes:
        if (built := self._built) is None:
            return b""
        digest = hashlib.sha256(repr((built.target, built.profile, built.plan_version)).encode())
        for data in (built.binaries or built.sources).values():
            digest.update(data)
        return digest.digest()

    def _read(self, number: int, buffers: dict[str, Buffer]) -> Trace:
        if not isinstance(source := self.source, Bundle):
            held = (x for x in source.inputs if isinstance(x, Captured))
            return self._traced(source, source.graph, (_host_data(x, x.data) for x in held))
        function, numbers = bundles.variant_in(source, number)
        graph = function.graph
        if self._built:
            plan = bundles.plan_in(source, number)
            parts = self._code_digest + plan + buffers[f"variants/{number}"]
            digest = hashlib.sha256(parts).hexdigest()
            graph = BuiltGraph(graph.steps, graph.outputs, self._built, plan, digest)

        def array(captured: Captured, number: int | None) -> node.HostData:
            data = buffers.get(f"{ARRAYS}{number}")
            found = self._arrays.get(key := (number, captured))
            return found or self._arrays.setdefault(key, _host_data(captured, data))

        held = (x for x in function.inputs if isinstance(x, Captured))
        return self._traced(function, graph, map(array, held, numbers))

    def _traced(self, function: Function, graph: Graph, arrays: Iterator[node.HostData]) -> Trace:
        inputs = [x if isinstance(x, int) else next(arrays) for x in function.inputs]
        frozen = Frozen(graph, inputs, list(function.scalars), list(map(_line, function.lines)))
        leaves, structure = trees.flatten(signatures.template(function.result))
        return Trace(frozen, structure, leaves, self._guard)


def _host_data(captured: Captured, data: Buffer | None) -> node.HostData:
    shape, dtype, _ = captured
    is_complete = data is not None and len(data) == math.prod(shape) * dtype.itemsize
    require(is_complete, "the data of an array that the function holds is missing")
    return node.HostData(np.frombuffer(data or b"", dtype).reshape(shape))


def _line(line: functions.Nested | str | None) -> node.Line:
    if isinstance(line, functions.Nested):
        bodies = [list(map(_line, body)) for body in line.bodies]
        return node.Site(line.where and loaded_line(line.where), bodies)
    return line and loaded_line(line)
