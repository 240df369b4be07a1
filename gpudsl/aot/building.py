"""`build`: traces functions at each of their lengths, and compiles them into one bundle."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpudsl.aot import backends, bundles, entries, functions, signatures
from gpudsl.aot.entries import Entry
from gpudsl.aot.weights import Weights
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.effects.results import GPUResult, attempted
from gpudsl.graph.freeze import Frozen
from gpudsl.runtime.failures import Blame
from gpudsl.tracing.dims import format_choice
from gpudsl.tracing.trace import Traceable, traceable

SECONDS = 600.0


class _Traced(NamedTuple):
    """An entry at one combination of lengths, which `label` names unless it is the only one."""

    variant: bundles.Variant
    frozen: Frozen
    label: str


def _labelled(error: GPUError, label: str) -> GPUError:
    if label:
        error.message = f"{label}: {error.message}"
        error.args = (error.message, *error.args[1:])
    return error


def _trace(entry: Entry, lengths: dict[str, int], weights: Weights, label: str) -> _Traced:
    given = traceable(entry.f)
    fresh: Any = Traceable(given.fn, given._static)  # A cached trace has its own snapshots.
    try:
        with weights.capturing():
            function, frozen = functions.traced(fresh, entries.specs_at(entry, lengths))
        arrays = tuple(weights.add(x) for x in frozen.inputs if not isinstance(x, int))
    except GPUError as error:
        raise _labelled(error, label) from None
    except Exception as error:
        if label:
            error.add_note(f"while tracing {label}")
        raise
    variant = bundles.Variant(function._replace(name=entry.name), arrays)
    return _Traced(variant, frozen._replace(inputs=[]), label)


def _trace_all(
    given: Sequence[Entry], weights: Weights
) -> tuple[list[signatures.Signature], list[_Traced]]:
    """The signature of each entry, and the traces of each in turn."""
    found, traces = [], list[_Traced]()
    for entry in given:
        dims, first = entries.dims_in(entry), len(traces)
        for lengths in entries.combinations(dims):
            label = entry.name if len(given) > 1 else ""
            label = f"{entry.name} with {format_choice(lengths)}" if lengths else label
            traces.append(_trace(entry, lengths, weights, label))
        signature = signatures.of(traces[first].variant.function)
        found.append(signatures.with_dims(signature, entries.leaves_of(entry), dims))
    return found, traces


def _blamed(error: GPUError, traces: Sequence[_Traced]) -> GPUError:
    """An error whose path starts with the number of a trace, at the user's line in that trace."""
    if not error._path or error._path[0] not in range(len(traces)):
        return error._relocated()
    (_, frozen, label), error._path = traces[error._path[0]], error._path[1:]
    try:
        with Blame(frozen, or_output=False):
            raise error
    except GPUError as located:
        return _labelled(located, label)


def build(
    f: Callable[..., Any] | Entry,
    *specs: Any,
    target: str,
    arch: str | None = None,
    service: str | None = None,
    toolchain: str | os.PathLike[str] | None = None,
    timeout: float = SECONDS,
) -> GPUResult[bundles.Bundle]:
    """Compiles `f`, or several entries, ahead of time. Equal arguments give equal bytes.

    Each function is compiled for every combination of the lengths of its `Dim`s, up to 1,024 in
    all. They share their arrays and their machine code.

    Args:
        f: A function of tensors, or an `Entry`. The arrays that it holds go into the bundle.
        specs: The function's arguments, as for `explain`, or else the other entries. A float
            stands for any float.
        target: `llvm`, `cuda`, `metal`, `opencl` or `hip`.
        arch: `cuda` and `hip` need one. `llvm` builds for this processor by default.
        service: The URL of a `gpudsl serve` to compile on. `GPUDSL_SERVICE_TOKEN` has its token.
        toolchain: A compiler's name or path, or `none` to leave Metal or OpenCL as text.
        timeout: Seconds to wait for a compiler or for the service.
    """

    def trace_and_compile() -> bundles.Bundle:
        name = backends.resolve_arch(target, arch)
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e7):
            raise InvalidArgument(f"timeout must be some seconds, not {timeout!r}")
        if service is not None and toolchain is not None:
            raise InvalidArgument("a service chooses its own toolchain")
        tool = None if toolchain is None else str(toolchain)
        found, traces = _trace_all(entries.entries_of(f, specs), weights := Weights())
        saved = [each.variant.function for each in traces]
        try:
            if service is None:
                graphs = [function.graph for function in saved]
                compiled = backends.compile_locally(graphs, target, name, tool, timeout)
            else:
                from gpudsl.aot import client  # It needs httpx, which is optional.

                compiled = client.compile_remotely(service, saved, target, name, timeout)
        except GPUError as error:
            raise _blamed(error, traces) from None
        return bundles.pack(found, [each.variant for each in traces], weights, compiled)

    return attempted(trace_and_compile)
