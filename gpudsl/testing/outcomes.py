"""Runs a program, on its own targets or wholly on the oracle, to an outcome of host data."""

from collections.abc import Callable
from typing import Any

from gpudsl.base import trees
from gpudsl.base.casting import cast
from gpudsl.base.errors import GPUError, Unsupported
from gpudsl.effects.program import GPU
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.effects.runloop import run
from gpudsl.runtime.connection import on_host
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.observing import Event
from gpudsl.runtime.session import redirected
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import source_of


def downloaded(result: GPUResult[Any]) -> GPUResult[Any]:
    """`result` with an array for each of its tensors."""
    try:
        arrays = {
            id(tensor): cast(on_host(source, copy=True), tensor.dtype)
            for tensor in trees.leaves_in(result, Tensor)
            if (source := source_of(tensor))
        }
    except GPUError as error:
        return GPUFailed(error._detached())
    return GPUSuccess(trees.replace(result.unwrap(), arrays)) if arrays else result


def run_all_on(oracle: Interpreter, program: GPU[Any]) -> GPUResult[Any]:
    """Runs all of `program` on `oracle`, whatever targets it names."""
    with redirected(lambda _: oracle):
        return downloaded(run(program, oracle))


def interpreter_recorder(used: list[Interpreter | None]) -> Callable[[Event], None]:
    """An observer that appends to `used` the interpreter that runs each graph."""

    def record(event: Event) -> None:
        if event.kind == "compile":
            if used and refused:  # A preference list has fallen back to its next entry.
                used.pop()
            used.append(event.interpreter)
            refused[:] = [event] * isinstance(event.error, Unsupported)

    refused: list[Event] = []
    return record
