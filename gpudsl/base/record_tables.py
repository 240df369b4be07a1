"""Stores records as a compressed table of their distinct values, which is small and quick to read.

Equal values are stored once (hash consing), and have a number each. The atoms come first. Each
level then has the containers whose parts are in earlier levels, in groups of one kind and length.
A group lists its parts column by column, as the differences of their numbers. Those repeat from
one layer of a model to the next, and a reader makes a whole group with no Python code for each.

    (Map("exp"), Map("log"), Map("exp"))
    atoms:  ["exp", "log"]
    levels: [[["Map", ["name"], 2, [0, 1]]], [["tuple", 3, 1, [2, 1, -1]]]]
"""

import json
import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpudsl.base import records
from gpudsl.base.collector import collection_paused
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import InvalidArgument, require
from gpudsl.base.nesting import deepen_stack

A = TypeVar("A")

_Fields: TypeAlias = tuple[str, ...]
_Rows: TypeAlias = Iterable[tuple[Any, ...]]
# Given a kind and the fields of a record, or None for any other kind, makes a value of each row.
_Maker: TypeAlias = Callable[[str, _Fields | None, _Rows], Iterable[Any]]

_ATOMS = frozenset({int, str, bool, type(None)})
_MOST_TEXT_BYTES = 64 << 20


class _Writer:
    """Numbers values as it meets them. `table` numbers them again, level by level."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}  # By an atom, or by a kind and the numbers of its parts.
        self._by_id: dict[int, int] = {}
        self._levels: list[int] = []
        self._atoms: dict[int, Any] = {}
        self._groups: dict[tuple[int, Any, int], dict[int, tuple[int, ...]]] = {}

    def add(self, value: Any) -> int:
        kind: Any = type(value)
        if kind in _ATOMS:
            key = (bool, value) if kind is bool else value
            if (number := self._numbers.get(key)) is None:
                number = self._numbers[key] = len(self._levels)
                self._levels.append(0)
                self._atoms[number] = value
            return number
        if (number := self._by_id.get(id(value))) is not None:
            return number
        children: Iterable[Any]
        if kind is list or isinstance(value, tuple):
            children = value
        elif kind is dict:
            children = chain.from_iterable(value.items())
        elif records.is_record(kind):
            children = [getattr(value, name) for name in records.fields_of(kind)]
        elif isinstance(value, np.dtype | bytes):
            kind, children = bytes if kind is bytes else np.dtype, [records.plain(value)]
        else:
            return self.add(records.plain(value))
        parts = tuple(map(self.add, children))
        if (number := self._numbers.get((kind, parts))) is None:
            number = self._numbers[kind, parts] = len(self._levels)
            self._levels.append(level := 1 + max(map(self._levels.__getitem__, parts), default=0))
            self._groups.setdefault((level, kind, len(parts)), {})[number] = parts
        self._by_id[id(value)] = number
        return number

    def table(self) -> dict[str, Any]:
        groups = sorted(self._groups.items(), key=lambda group: group[0][0])
        order = chain(self._atoms, *(rows for _, rows in groups))
        renumbered = {old: new for new, old in enumerate(order)}
        levels: list[list[Any]] = [[] for _ in range(max(self._levels))]
        for (level, kind, length), rows in groups:
            columns = chain.from_iterable(zip(*rows.values(), strict=True))
            numbers = list(map(renumbered.__getitem__, columns))
            differences = list(map(operator.sub, numbers, [0, *numbers]))
            fields = records.fields_of(kind) if records.is_record(kind) else length
            levels[level - 1].append([kind.__name__, fields, len(rows), differences])
        return {"atoms": list(self._atoms.values()), "levels": levels}


@collection_paused()
def written(value: Any) -> bytes:
    """The table of a record. Equal values give equal bytes."""
    (writer := _Writer()).add(value)
    return zlib.compress(json.dumps(writer.table(), separators=(",", ":")).encode())


@collection_paused()
def read(kind: type[A], data: bytes) -> A:
    """What `written` made `data` from. It is for trusted data, since it checks no field's type.

    Even so, it makes only the records that `kind` may hold. Equal values become one object.
    """
    value = _root(_parsed(data), lambda atom: atom, partial(_values, kind))
    require(type(value) is kind, f"this is not the table of a {kind.__name__}")
    return value  # type: ignore[no-any-return]


def as_plain(data: bytes, most_bytes: int) -> Any:
    """What `records.plain` gives for the value in any table, for `records.typed` to check.

    A small table can stand for a huge value, so its text must have at most about `most_bytes`.
    """

    def sizes(_kind: str, fields: _Fields | None, rows: _Rows) -> Iterable[int]:
        own = sum(map(len, fields or ()), 1)
        return (min(sum(row, own), most_bytes + 1) for row in rows)

    table = _parsed(data)
    size = _root(table, lambda atom: 1 + len(str(atom)), sizes)
    require(size <= most_bytes, f"this table stands for over {most_bytes:,} bytes")
    return _root(table, lambda atom: atom, _plain_values)


def _parsed(data: bytes) -> Any:
    try:
        text = (inflater := zlib.decompressobj()).decompress(data, _MOST_TEXT_BYTES)
    except zlib.error as error:
        raise InvalidArgument(f"this is not a table of records: {error}") from None
    require(inflater.eof, f"this table is cut short, or has over {_MOST_TEXT_BYTES:,} bytes")
    return records.parsed(text)


def _root(table: Any, atom: Callable[[Any], Any], make: _Maker) -> Any:
    """The last value of a table."""
    try:
        require(_ATOMS.issuperset(map(type, table["atoms"])), "an atom of a table is a container")
        values, depth = list(map(atom, table["atoms"])), len(table["levels"])
        require(depth <= records.MOST_DEPTH, f"the data is nested over {records.MOST_DEPTH} deep")
        if depth >= records.SHALLOW_DEPTH:
            deepen_stack()
        for kind, fields, count, differences in chain.from_iterable(table["levels"]):
            names = None if type(fields) is int else tuple(fields)
            length = fields if names is None else len(names)
            fits = count > 0 and len(differences) == length * count and (length > 0 or count == 1)
            require(fits, "a group of a table has the wrong size")
            parts = list(map(values.__getitem__, accumulate(differences)))
            columns = [parts[start : start + count] for start in range(0, len(parts), count)]
            values += make(kind, names, zip(*columns, strict=True) if columns else [()])
        return values[-1]
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidArgument(f"this is not a table of records: {error!r}"[:200]) from None


def _pairs(row: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(row[::2], row[1::2], strict=True)


_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "list": list,
    "dict": lambda row: dict(_pairs(row)),
    "bytes": lambda row: bytes.fromhex(*row),
    "dtype": lambda row: records.typed(DType, *row),
}
_PLAIN_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "tuple": list,
    "list": list,
    "dict": lambda row: list(map(list, _pairs(row))),
    "bytes": operator.itemgetter(0),
    "dtype": operator.itemgetter(0),
}


def _values(root: type, name: str, fields: _Fields | None, rows: _Rows) -> Iterable[Any]:
    if fields is None:
        return map(_CONTAINERS[name], rows)
    kind = _record_class(root, name, fields)
    if issubclass(kind, tuple) and fields == records.fields_of(kind):
        return map(partial(tuple.__new__, kind), rows)  # It runs no Python.
    return (kind(**dict(zip(fields, row, strict=True))) for row in rows)


def _plain_values(name: str, fields: _Fields | None, rows: _Rows) -> Iterable[Any]:
    if fields is None:
        return map(_PLAIN_CONTAINERS[name], rows)
    return (dict(zip(fields, row, strict=True)) | {"$": name} for row in rows)


@cache
def _record_class(root: type, name: str, fields: _Fields) -> type:
    """Of the records in `root` with this name and these fields, the one with the fewest others."""
    named = (kind for kind in records.records_in(root) if kind.__name__ == name)
    fitting = [kind for kind in named if set(fields) <= set(records.fields_of(kind))]
    require(bool(fitting), f"a {root.__name__} holds no {name} with the fields {fields}"[:200])
    return min(fitting, key=lambda kind: len(records.fields_of(kind)))
