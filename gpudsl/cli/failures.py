"""Turns a command's failure into a message on stderr and an exit status."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import typer

from gpudsl.base.errors import GPUError
from gpudsl.base.text import printable
from gpudsl.effects.results import GPUFailed, GPUResult

A = TypeVar("A")


def unwrapped(result: GPUResult[A]) -> A:
    """What a result holds. A failure is raised."""
    if isinstance(result, GPUFailed):
        raise result.failure()
    return result.unwrap()


@contextmanager
def reported() -> Iterator[None]:
    """Within this block, a `GPUError` or an `OSError` is printed, and exits with 1."""
    try:
        yield
    except GPUError as error:
        first, *log = str(error).split("\n")
        message = "\n".join(map(printable, [f"{type(error).__name__}: {first}", *log]))
    except OSError as error:
        message = printable(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    else:
        return
    typer.echo(f"gpudsl: {message}", err=True)
    raise typer.Exit(1)
