"""`build`: compiles a function for a target, with no need for its device."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from gpudsl.aot import bundles, functions, toolchains
from gpudsl.base.errors import InvalidArgument, KernelFailed
from gpudsl.effects.results import GPUResult, attempted
from gpudsl.graph.graph import Graph
from gpudsl.runtime.connection import Blame, guarded
from gpudsl.runtime.prebuilt import Built

SECONDS = 600.0
# Each target's class, its table of architectures, and the one to take if none is named.
_GPUS = {
    "cuda": ("CUDA", "cuda.profiles:UNITS", None),
    "metal": ("Metal", "metal.profiles:FAMILIES", "apple7"),
    "opencl": ("OpenCL", "opencl.profiles:PROFILES", "generic"),
    "hip": ("HIP", "hip:UNITS", None),
}
TARGETS = ("llvm", *_GPUS)


def _part(location: str) -> Any:
    module, _, name = location.partition(":")
    return getattr(importlib.import_module(f"gpudsl.interpreters.{module}"), name)


def architectures(target: str) -> list[str]:
    """Those that `target` can be built for."""
    if not isinstance(target, str) or target not in TARGETS:
        raise InvalidArgument(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    return list(_part(_GPUS[target][1] if target in _GPUS else "llvm.machine:ARCHITECTURES"))


def named_arch(target: str, arch: str | None) -> str | None:
    """`arch`, or the target's default. For `llvm`, None is this very processor."""
    known = architectures(target)
    if arch is None and target == "llvm":
        return None
    arch = _GPUS[target][2] if arch is None else arch
    if not isinstance(arch, str) or arch not in known:
        raise InvalidArgument(f"arch for {target} must be one of {', '.join(known)}, not {arch!r}")
    return arch


def compiled(
    graph: Graph, target: str, arch: str | None, toolchain: str | None, seconds: float
) -> Built:
    """Plans and compiles `graph` on this machine. It runs none of it."""
    arch, what = named_arch(target, arch), f"building for {target}"
    if arch is None or target == "llvm":
        if toolchain is not None:
            raise InvalidArgument("llvm has its own compiler, and takes no toolchain")
        return guarded(KernelFailed, what, _part("llvm.generator:build"), graph, arch)  # type: ignore[no-any-return]
    emit = _part(f"{target}:{_GPUS[target][0]}")()._emit
    built: Built = guarded(KernelFailed, what, emit, graph, arch)
    if not built.sources or (tool := toolchains.choose(target, arch, toolchain)) is None:
        return built
    ((name, text),) = built.sources.items()
    binaries = {f"kernels.{tool.kind.suffix}": tool.compile(name, text, arch, seconds)}
    return built._replace(binaries=binaries, toolchains={tool.kind.name: tool.version})


def build(
    f: Callable[..., Any],
    *specs: Any,
    target: str,
    arch: str | None = None,
    service: str | None = None,
    toolchain: str | os.PathLike[str] | None = None,
    timeout: float = SECONDS,
) -> GPUResult[bundles.Bundle]:
    """Compiles `f` ahead of time. The same arguments and toolchain give the same bytes.

    Args:
        f: A function of tensors. The arrays that it holds go into the bundle.
        specs: Its arguments, as for `explain`. A float stands for any float.
        target: `llvm`, `cuda`, `metal`, `opencl` or `hip`.
        arch: `cuda` and `hip` need one. `llvm` builds for this processor by default.
        service: The URL of a `gpudsl serve` to compile on. `GPUDSL_SERVICE_TOKEN` has its token.
        toolchain: A compiler's name or path, or `none` to leave Metal or OpenCL as text.
        timeout: Seconds to wait for a compiler or for the service.
    """

    def made() -> bundles.Bundle:
        name = named_arch(target, arch)
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e7):
            raise InvalidArgument(f"timeout must be some seconds, not {timeout!r}")
        if service is not None and toolchain is not None:
            raise InvalidArgument("a service chooses its own toolchain")
        tool = None if toolchain is None else str(toolchain)
        function, frozen = functions.traced(f, specs)
        with Blame(frozen, or_output=False):
            if service is None:
                built = compiled(function.graph, target, name, tool, timeout)
            else:
                client = importlib.import_module("gpudsl.aot.client")
                built = client.compiled_by(service, function, target, name, timeout)
        return bundles.packed(function, built)

    return attempted(made)
