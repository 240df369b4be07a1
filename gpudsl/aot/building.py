"""`build`: compiles a function for a target, with no need for its device."""

import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from gpudsl.aot import bundles, functions, toolchains
from gpudsl.base.errors import InvalidArgument, KernelFailed
from gpudsl.effects.results import GPUResult, attempted
from gpudsl.graph.graph import Graph
from gpudsl.runtime.failures import Blame, guarded
from gpudsl.runtime.prebuilt import Built

SECONDS = 600.0
TARGETS = ("llvm", "cuda", "metal", "opencl", "hip")
_DEFAULT_ARCH = {"metal": "apple7", "opencl": "generic"}


class _Backend(NamedTuple):
    """`build(graph, arch)` gives the plan and the sources. Only llvm's gives binaries too."""

    architectures: Collection[str]
    build: Callable[[Graph, Any], Built]


def _backend(target: str) -> _Backend:
    """Imports a back end on first use: `load` and the CLI's start-up need none of them."""
    if not isinstance(target, str) or target not in TARGETS:
        raise InvalidArgument(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if target == "llvm":
        from gpudsl.interpreters.llvm import generator, machine

        return _Backend(machine.ARCHITECTURES, generator.build)
    from gpudsl.interpreters import cuda, hip, metal, opencl
    from gpudsl.interpreters.gpu.generator import build as generate

    profiles, dialect = {
        "cuda": (cuda.profiles.PROFILES, cuda.dialect.DIALECT),
        "metal": (metal.profiles.PROFILES, metal.dialect.DIALECT),
        "opencl": (opencl.profiles.PROFILES, opencl.dialect.DIALECT),
        "hip": (hip.PROFILES, hip.DIALECT),
    }[target]
    return _Backend(profiles, lambda graph, arch: generate(target, dialect, graph, profiles[arch]))


def architectures(target: str) -> list[str]:
    """The architectures that `target` can be built for."""
    return list(_backend(target).architectures)


def resolve_arch(target: str, arch: str | None) -> str | None:
    """Checks `arch`, or gives the target's default. For `llvm`, None is the host's processor."""
    known = architectures(target)
    if arch is None and target == "llvm":
        return None
    arch = _DEFAULT_ARCH.get(target) if arch is None else arch
    if not isinstance(arch, str) or arch not in known:
        raise InvalidArgument(f"arch for {target} must be one of {', '.join(known)}, not {arch!r}")
    return arch


def compile_locally(
    graph: Graph, target: str, arch: str | None, toolchain: str | None, seconds: float
) -> Built:
    """Plans and compiles `graph` on this machine. It runs none of it."""
    arch = resolve_arch(target, arch)
    if target == "llvm" and toolchain is not None:
        raise InvalidArgument("llvm has its own compiler, and takes no toolchain")
    built = guarded(KernelFailed, f"building for {target}", _backend(target).build, graph, arch)
    if built.binaries or not built.sources:
        return built
    if (tool := toolchains.choose(target, built.arch, toolchain)) is None:
        return built
    ((name, text),) = built.sources.items()
    binaries = {f"kernels.{tool.kind.suffix}": tool.compile(name, text, built.arch, seconds)}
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

    def trace_and_compile() -> bundles.Bundle:
        name = resolve_arch(target, arch)
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e7):
            raise InvalidArgument(f"timeout must be some seconds, not {timeout!r}")
        if service is not None and toolchain is not None:
            raise InvalidArgument("a service chooses its own toolchain")
        tool = None if toolchain is None else str(toolchain)
        function, frozen = functions.traced(f, specs)
        with Blame(frozen, or_output=False):
            if service is None:
                built = compile_locally(function.graph, target, name, tool, timeout)
            else:
                from gpudsl.aot import client  # It needs httpx, which is optional.

                built = client.compile_remotely(service, function, target, name, timeout)
        return bundles.pack(function, built)

    return attempted(trace_and_compile)
