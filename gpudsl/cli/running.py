"""`gpudsl run`, `check`, `explain` and `profile`: a function of a module, on data from files."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import gpudsl as gd
from gpudsl import testing
from gpudsl.base import trees
from gpudsl.base.files import write_atomically
from gpudsl.base.text import printable
from gpudsl.cli import arrays
from gpudsl.cli.failures import reported, unwrapped
from gpudsl.cli.loading import arguments_of, check_arguments, function_at, target_of
from gpudsl.cli.progress import progress
from gpudsl.testing.judging import is_numeric, leaves_of

Function = Annotated[
    str,
    typer.Argument(
        metavar="MODULE:FUNCTION", help="Of tensors, or giving a program; or BUNDLE:ENTRY."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(help="x.npy, all.npz, all.safetensors:one or a number; name=... for a keyword."),
]
On = Annotated[str | None, typer.Option(help="An interpreter, or several with commas.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="A .npy, .npz or .safetensors file to write.")
]
Arch = Annotated[str | None, typer.Option(help="Plan for this architecture, with no device.")]
Reproducer = Annotated[Path | None, typer.Option(help="Where to write a failing script.")]
Svg = Annotated[Path | None, typer.Option(help="A picture of the kernels to write.")]


def _gives_program(f: Callable[..., Any]) -> bool:
    says_so = bool(re.search("GPU|Stream", str(getattr(f, "__annotations__", {}).get("return"))))
    return says_so or inspect.isgeneratorfunction(inspect.unwrap(f))


def _collected(result: Any) -> Any:
    return result.collect() if isinstance(result, gd.Stream) else result


def _program(function: str, inputs: list[str] | None) -> gd.GPU[Any]:
    f, (args, kwargs) = function_at(function), arguments_of(inputs or ())
    if isinstance(f, gd.Loaded):
        return f._anywhere().program(*args, **kwargs).flat_map(gd.download)
    f = f.fn if isinstance(f, gd.Jitted) else f
    check_arguments(inspect.unwrap(f), args, kwargs)
    if trees.leaves_in((args, kwargs), gd.Spec):
        raise gd.InvalidArgument("a spec has no data to run on: it is for explain and build")
    if _gives_program(f):
        return (
            gd.pure(None).flat_map(lambda _: _collected(f(*args, **kwargs))).flat_map(gd.download)
        )
    leaves, structure = trees.flatten((args, kwargs))
    given = [x for x in leaves if isinstance(x, np.ndarray)]

    def applied(tensors: list[Any]) -> gd.GPU[Any]:
        rest = iter(tensors)
        uploaded = [next(rest) if isinstance(x, np.ndarray) else x for x in leaves]
        xs, named = trees.unflatten(structure, uploaded)
        result = _collected(f(*xs, **named))
        return (result if isinstance(result, gd.GPU) else gd.pure(result)).flat_map(gd.download)

    return gd.traverse(partial(gd.upload, copy=False), given).flat_map(applied)


def _named(result: gd.GPUResult[Any]) -> dict[str, Any]:
    """Each array of a result, by a name such as `scores` or `0.mean`."""
    unwrapped(result)
    numeric = {k: x for k, x in leaves_of(result).items() if is_numeric(x)}
    names = (re.sub(r"\[('?)(.*?)\1\]", r".\2", k.removeprefix("result")) for k in numeric)
    pairs = zip(names, numeric.values(), strict=True)
    found = {name.lstrip(".") or "result": np.asarray(x) for name, x in pairs}
    if len(found) != len(numeric):
        raise gd.InvalidArgument("two parts of the result would be saved under one name")
    return found


def run(function: Function, inputs: Inputs = None, on: On = None, output: Output = None) -> None:
    """Run a function, and print or save its result."""
    with reported():
        if output:
            arrays.check_suffix(output)
        with progress("running"):
            found = _named(result := gd.run(_program(function, inputs), target_of(on)))
        if output:
            arrays.write(output, found)
    for name, x in found.items():
        typer.echo(f"{printable(name)}: {x.dtype}{list(x.shape)}" + ("" if output else f"\n{x}"))
    if not found:
        typer.echo(printable(repr(result.unwrap())))


def check(
    function: Function,
    inputs: Inputs = None,
    on: On = None,
    rtol: Annotated[float | None, typer.Option(help="In place of the program's rounding.")] = None,
    atol: Annotated[float | None, typer.Option(help="Likewise.")] = None,
    reproducer: Reproducer = None,
) -> None:
    """Compare an interpreter with the oracle. Exits with 1 if they diverge or both fail."""
    with reported():
        with progress("checking"):
            report = testing.check(_program(function, inputs), target_of(on), rtol=rtol, atol=atol)
        if report.ok or (isinstance(report.actual, gd.GPUFailed) and not report.reproducer):
            unwrapped(report.actual)
        typer.echo(report)
        if report.reproducer and reproducer:
            write_atomically(reproducer, report.reproducer.encode())
        elif report.reproducer:
            is_short = len(report.reproducer) < 4000
            typer.echo(f"\n{report.reproducer}" if is_short else "--reproducer saves it")
    raise typer.Exit(0 if report.ok else 1)


def explain(
    function: Function,
    inputs: Inputs = None,
    on: On = None,
    arch: Arch = None,
    source: Annotated[bool, typer.Option("--source", help="Print each kernel's text too.")] = False,
    svg: Svg = None,
) -> None:
    """Show how a function of tensors would run. An input may be a spec, such as 'float32[8,3]'."""
    with reported():
        with progress("planning"):
            f, (args, kwargs) = function_at(function), arguments_of(inputs or ())
            if _gives_program(f):
                raise gd.InvalidArgument(
                    f"{function} gives a program: use profile to see its kernels"
                )
            f = f.fn if isinstance(f, gd.Jitted) else f
            check_arguments(f, args, kwargs)
            plan = gd.explain(
                lambda xs, named: f(*xs, **named), tuple(args), kwargs, on=target_of(on), arch=arch
            )
        typer.echo(found := unwrapped(plan))
        for number, kernel in enumerate(found.kernels if source else ()):
            typer.echo(f"\nkernel {number}\n{kernel.source}")
        if svg:
            write_atomically(svg, found.svg().encode())


def profile(
    function: Function,
    inputs: Inputs = None,
    on: On = None,
    trace: Annotated[Path | None, typer.Option(help="A Chrome trace to write.")] = None,
    svg: Svg = None,
) -> None:
    """Run a function, and show the time of each compile, transfer and kernel."""
    with reported():
        with progress("profiling"):
            found = gd.profile(_program(function, inputs), target_of(on))
        unwrapped(found.result)
        typer.echo(found)
        if trace:
            found.chrome_trace(trace)
        if svg:
            write_atomically(svg, found.svg().encode())
