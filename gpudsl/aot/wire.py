"""The JSON form of a `GPUError`, between the compile service, its workers and its clients."""

from typing import Any

from gpudsl.base import errors
from gpudsl.base.errors import GPUError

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
