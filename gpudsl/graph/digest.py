"""A digest of a graph, which is the same in every process."""

import hashlib
import json

from gpudsl.base import records
from gpudsl.graph.graph import Graph


def digest(graph: Graph) -> str:
    """A SHA-256 of all that `graph` is compared by. Each distinct operation is spelled out once."""
    kinds: dict[object, int] = {}
    rows = [
        (kinds.setdefault((op, shape, dtype), len(kinds)), operands)
        for op, operands, shape, dtype in graph.steps
    ]
    kind: type = type(graph)
    rest = [getattr(graph, name) for name in records.fields_of(kind) if name != "steps"]
    return hashlib.sha256(
        records.dumped((list(kinds), rest)) + json.dumps(rows).encode()
    ).hexdigest()
