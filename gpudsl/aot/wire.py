"""How a failure travels between the compile service, its workers and its clients."""

from typing import Any

from gpudsl.base import errors
from gpudsl.base.errors import GPUError

_KINDS = {
    kind.__name__: kind for kind in GPUError.__subclasses__() if kind.__module__ == errors.__name__
}


def sent(error: GPUError) -> dict[str, Any]:
    """As JSON's values. `step` is the path to the step at fault, if one is."""
    return {"kind": type(error).__name__, "message": error.message, "step": list(error._path)}


def received(data: Any) -> GPUError | None:
    """The reverse, or None if `data` is something else."""
    match data:
        case {"kind": str(kind), "message": str(message), "step": [*path]} if kind in _KINDS:
            error = _KINDS[kind](message)
            return error.at_step(*path) if path and all(type(x) is int for x in path) else error
    return None
