"""The JSON forms that pass between the compile service, its workers and its clients."""

import base64
from collections.abc import Iterable
from typing import Any

from gpudsl.aot import functions
from gpudsl.aot.functions import Function
from gpudsl.base import errors, record_tables
from gpudsl.base.errors import GPUError, InvalidArgument, require
from gpudsl.tracing.dims import MOST_VARIANTS

_KINDS = {
    kind.__name__: kind for kind in GPUError.__subclasses__() if kind.__module__ == errors.__name__
}


def encode(error: GPUError) -> dict[str, Any]:
    """`error` as a JSON object. Its `step` is the path to the step at fault, if there is one."""
    return {"kind": type(error).__name__, "message": error.message, "step": list(error._path)}


def decode(data: Any) -> GPUError | None:
    """The error that `encode` made `data` from, or None if `data` is something else."""
    match data:
        case {"kind": str(kind), "message": str(message), "step": [*path]} if kind in _KINDS:
            error = _KINDS[kind](message)
            return error.at_step(*path) if path and all(type(x) is int for x in path) else error
    return None


def encode_functions(given: Iterable[Function]) -> list[str]:
    """A request's `functions`: the table of each, in base64."""
    return [base64.b64encode(record_tables.written(function)).decode() for function in given]


def tables_in(data: Any) -> list[bytes]:
    """The tables in a request's `functions`, unread."""
    is_list = isinstance(data, list) and 1 <= len(data) <= MOST_VARIANTS
    require(is_list, f"functions is a list of 1 to {MOST_VARIANTS:,}")
    try:
        return [base64.b64decode(text, validate=True) for text in data]
    except (TypeError, ValueError):
        raise InvalidArgument("each of functions is a table in base64") from None


def decode_functions(data: Any) -> list[Function]:
    """What `encode_functions` made `data` from. Every part of it is checked."""
    plain = (record_tables.as_plain(table, functions.MOST_BYTES) for table in tables_in(data))
    return list(map(functions.checked, plain))
