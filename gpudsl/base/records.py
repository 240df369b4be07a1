"""Turns records into JSON's values and back, checking each part against its declared type.

A record is a named tuple or a dataclass. It becomes an object with its class's name under `$`.
A field with a default may be absent, so a format can gain one and still read its old files.
Reading makes only the classes that the declared types name, and runs none of the input.
"""

import contextlib
import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np

from gpudsl.base.dtypes import NUMPY_DTYPES, bf16, is_bfloat16
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.nesting import MAX_NESTING, SHALLOW, deepen_stack

A = TypeVar("A")

_DEPTH_PER_BODY = 5  # A graph, its steps, a step, its operation and that one's bodies.
MOST_DEPTH = _DEPTH_PER_BODY * MAX_NESTING + 200  # Of objects and arrays within each other.
SHALLOW_DEPTH = _DEPTH_PER_BODY * SHALLOW  # Deeper data needs `deepen_stack`.
_PLAIN = (int, str, bool, type(None))
_DTYPES = {item.name: item for item in NUMPY_DTYPES}
_NAMES = {item: item.name for item in NUMPY_DTYPES}
_FORWARD: dict[str, type] = {}


def recursive(kind: type[A]) -> type[A]:
    """Marks a record that the records within it name by a forward reference."""
    _FORWARD[kind.__name__] = kind
    return kind


def is_record(kind: object) -> bool:
    """Whether `kind` is the class of a named tuple or a dataclass."""
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@cache
def records_in(root: type) -> tuple[type, ...]:
    """The record `root`, and every record that the declared types of its fields lead to."""
    found: dict[type, None] = {}
    hints: list[Any] = [root]
    for hint in hints:
        if not is_record(hint):
            hints += typing.get_args(hint)
        elif hint not in found:
            found[hint] = None
            hints += (_hints(hint)[name] for name in fields_of(hint))
    return tuple(found)


@cache
def fields_of(kind: type) -> tuple[str, ...]:
    """The names of a record's fields, but for those that play no part in its equality."""
    if dataclasses.is_dataclass(kind):
        return tuple(item.name for item in dataclasses.fields(kind) if item.compare)
    return tuple(kind._fields)  # type: ignore[attr-defined]


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. Bytes become hexadecimal, and a function is left out."""
    kind: type = type(value)
    if kind in _PLAIN:
        return value
    if kind is tuple or kind is list:
        return [item if type(item) is int else plain(item) for item in value]
    if isinstance(value, str):  # Such as a source line that has a scope.
        return str(value)
    if isinstance(value, np.dtype):
        return "bfloat16" if is_bfloat16(value) else _NAMES[value]
    if kind is bytes:
        return value.hex()
    if kind is dict:
        return [[plain(key), plain(item)] for key, item in value.items()]
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if callable(value):
        return None
    return {"$": kind.__name__} | {name: plain(getattr(value, name)) for name in fields_of(kind)}


def dumped(value: Any) -> bytes:
    """The JSON text of `value`. Equal values give equal bytes."""
    return json.dumps(plain(value), separators=(",", ":")).encode()


def parsed(text: bytes | str) -> Any:
    """JSON's values for `text`."""
    try:
        with contextlib.suppress(RecursionError):
            return json.loads(text)
        deepen_stack()
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"this is not JSON that can be read: {error}") from None


def typed(kind: type[A], data: Any) -> A:
    """What `plain` made `data` from, if that was a `kind`."""
    return _read(kind, data, 0)  # type: ignore[no-any-return]


def _read(hint: Any, data: Any, depth: int) -> Any:
    if type(data) is int and not -(2**63) <= data < 2**64:
        raise InvalidArgument("a number does not fit 64 bits")
    if hint is int and type(data) is int:
        return data
    if depth == SHALLOW_DEPTH:
        deepen_stack()
    if depth > MOST_DEPTH:
        raise InvalidArgument(f"the data is nested more than {MOST_DEPTH} deep")
    tag = data.get("$") if type(data) is dict else type(data)
    reader = _readers(hint).get(tag) if isinstance(tag, str | type) else None
    if reader is None:
        wanted = (x if isinstance(x, str) else x.__name__ for x in _readers(hint))
        raise InvalidArgument(f"expected {' or '.join(wanted) or 'nothing'}, not {_brief(data)}")
    return reader(data, depth + 1)


def _brief(data: Any) -> str:
    if isinstance(data, dict):
        return f"an object marked {_brief(data.get('$'))}" if "$" in data else "an object"
    return "an array" if isinstance(data, list) else repr(data)[:40]


@cache
def _readers(hint: Any) -> dict[Any, Callable[[Any, int], Any]]:
    """For each type of JSON value, or name of a record, that `hint` allows."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return {tag: reader for item in arguments for tag, reader in _readers(item).items()}
    if hint in _PLAIN:
        return {hint: lambda data, _: data}
    if hint is bytes:
        return {str: _bytes}
    if origin is np.dtype:
        return {str: lambda x, _: bf16() if x == "bfloat16" else _DTYPES[_among(x, _DTYPES)]}
    if origin is Literal:
        return {str: lambda data, _: _among(data, arguments)}
    if origin is dict:
        pairs = list[tuple[arguments[0], arguments[1]]]  # type: ignore[valid-type]
        return {list: lambda data, depth: dict(_read(pairs, data, depth))}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        return {list: lambda data, depth: origin([_read(arguments[0], x, depth) for x in data])}
    if origin is tuple:
        return {list: lambda data, depth: _items(arguments, data, depth)}
    if is_record(hint):
        return {hint.__name__: lambda data, depth: _record(hint, data, depth)}
    return {}


def _bytes(data: str, _: int) -> bytes:
    try:
        return bytes.fromhex(data)
    except ValueError:
        raise InvalidArgument(f"expected hexadecimal digits, not {_brief(data)}") from None


def _among(data: str, choices: Any) -> str:
    if data not in choices:
        raise InvalidArgument(f"expected one of {', '.join(choices)}, not {_brief(data)}")
    return data


def _items(hints: tuple[Any, ...], data: list[Any], depth: int) -> tuple[Any, ...]:
    if len(data) != len(hints):
        raise InvalidArgument(f"expected {len(hints)} items, not {len(data)}")
    return tuple([_read(*pair, depth) for pair in zip(hints, data, strict=True)])


@cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, localns=_FORWARD)


def _record(kind: type, data: dict[str, Any], depth: int) -> Any:
    names, hints = fields_of(kind), _hints(kind)
    fields = {name: _read(hints[name], data[name], depth) for name in names if name in data}
    if len(data) == len(fields) + 1:
        with contextlib.suppress(TypeError):  # A field with no default is absent.
            return kind(**fields)
    raise InvalidArgument(f"a {kind.__name__} has exactly the fields: {', '.join(names)}")
