"""Runs a program to an outcome that holds only host data, on a target or on one stand-in."""

import importlib
from collections.abc import Callable, Sequence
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


def oracle_part(name: str = "") -> Any:
    """A module of the `cpu` interpreter."""
    return importlib.import_module(f"gpudsl.interpreters.cpu{name and '.'}{name}")


def on_the_host(result: GPUResult[Any]) -> GPUResult[Any]:
    """`result` with an array for each of its tensors."""
    try:
        arrays = {
            id(each): cast(on_host(source, copy=True), each.dtype)
            for each in trees.leaves_in(result, Tensor)
            if (source := source_of(each))
        }
    except GPUError as error:
        return GPUFailed(error._detached())
    return GPUSuccess(trees.replace(result.unwrap(), arrays)) if arrays else result


def run_all_on(oracle: Interpreter, program: GPU[Any]) -> GPUResult[Any]:
    """Whatever targets the program names."""
    with redirected(lambda _: oracle):
        return on_the_host(run(program, oracle))


def perturbed(targets: Sequence[Interpreter]) -> Callable[[int], Interpreter]:
    """From a seed to an oracle that rounds in one of the other ways that `targets` may."""
    return lambda seed: oracle_part("perturbed").Perturbed(seed, targets)


def collector(found: list[Interpreter | None]) -> Callable[[Event], None]:
    """An observer that notes which interpreter is given each graph."""

    def note(event: Event) -> None:
        if event.kind == "compile":
            if found and refused:  # A list has stepped down.
                found.pop()
            found.append(event.interpreter)
            refused[:] = [event] * isinstance(event.error, Unsupported)

    refused: list[Event] = []
    return note
