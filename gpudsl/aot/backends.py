"""Compiles graphs for a target with no need for its device. They share one set of kernels."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gpudsl.aot import toolchains
from gpudsl.base import record_tables, records
from gpudsl.base.errors import GPUError, InvalidArgument, KernelFailed, require
from gpudsl.graph.graph import Graph
from gpudsl.runtime.failures import guarded
from gpudsl.runtime.prebuilt import Built

if TYPE_CHECKING:
    from gpudsl.compiler.plan.execution_plan import KernelSource
    from gpudsl.interpreters.compiling import CodeGenerator

TARGETS = ("llvm", "cuda", "metal", "opencl", "hip")
_DEFAULT_ARCH = {"metal": "apple7", "opencl": "generic"}

# The thread count that a bundle's work is partitioned for. It suits more and fewer, and a fixed
# one makes the bundle the same on any machine.
_LLVM_THREADS = 8


class Compiled(NamedTuple):
    """The table of an execution plan for each of some graphs, and the kernels of them all."""

    plans: list[bytes]
    built: Built


class _Code(NamedTuple):
    sources: dict[str, str]
    binaries: dict[str, bytes]
    toolchains: dict[str, str]


class _Backend(NamedTuple):
    """`code` takes every kernel, and the seconds that a vendor's compiler may run for."""

    arch: str
    generator: "CodeGenerator[Any]"
    code: Callable[[Sequence["KernelSource"], float], _Code]


# Each back end is imported on first use: `load` and the command's start-up need none of them.
def _llvm(arch: str | None, toolchain: str | None) -> _Backend:
    from gpudsl.interpreters.compiling import Options
    from gpudsl.interpreters.llvm import generator, machine, native, runtime

    require(toolchain is None, "llvm has its own compiler, and takes no toolchain")
    target = machine.named(arch)

    def code(kernels: Sequence["KernelSource"], _seconds: float) -> _Code:
        texts = {x.name: x.text for x in kernels} | {"runtime": runtime.runtime_text(target)}
        binaries = {f"{name}.o": native.object_code(text, target) for name, text in texts.items()}
        return _Code({f"{k}.ll": x for k, x in texts.items()}, binaries, {"LLVM": native.version()})

    options = Options(target, _LLVM_THREADS)
    return _Backend(arch or target.cpu, generator.LLVMGenerator("llvm", options), code)


def _gpu(target: str, arch: str | None, toolchain: str | None) -> _Backend:
    from gpudsl.interpreters.compiling import Options
    from gpudsl.interpreters.gpu.generator import DEFAULT_BLOCK_SIZE, GPUGenerator
    from gpudsl.interpreters.gpu.printer import translation_unit

    profiles, dialect = _profiles_and_dialect(target)
    profile, name = profiles[arch], f"kernels.{dialect.suffix}"

    def code(kernels: Sequence["KernelSource"], seconds: float) -> _Code:
        sources = {name: translation_unit(kernels, dialect)} if kernels else {}
        if not kernels or (tool := toolchains.choose(target, profile.arch, toolchain)) is None:
            return _Code(sources, {}, {})
        binary = tool.compile(name, sources[name], profile.arch, seconds)
        versions = {tool.kind.name: tool.version}
        return _Code(sources, {f"kernels.{tool.kind.suffix}": binary}, versions)

    options = Options(profile, DEFAULT_BLOCK_SIZE)
    return _Backend(profile.arch, GPUGenerator(target, options, dialect), code)


def _profiles_and_dialect(target: str) -> tuple[Any, Any]:
    from gpudsl.interpreters import cuda, hip, metal, opencl

    return {
        "cuda": (cuda.profiles.PROFILES, cuda.dialect.DIALECT),
        "metal": (metal.profiles.PROFILES, metal.dialect.DIALECT),
        "opencl": (opencl.profiles.PROFILES, opencl.dialect.DIALECT),
        "hip": (hip.PROFILES, hip.DIALECT),
    }[target]


def architectures(target: str) -> Collection[str]:
    """The architectures that `target` can be built for."""
    if not isinstance(target, str) or target not in TARGETS:
        raise InvalidArgument(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if target != "llvm":
        return list(_profiles_and_dialect(target)[0])
    from gpudsl.interpreters.llvm import machine

    return list(machine.ARCHITECTURES)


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
    graphs: Sequence[Graph], target: str, arch: str | None, toolchain: str | None, seconds: float
) -> Compiled:
    """Plans and compiles `graphs` on this machine. It runs none of them.

    If one cannot be planned, the path of the error starts with its number.
    """
    from gpudsl.compiler.plan import execution_plan

    arch, what = resolve_arch(target, arch), f"building for {target}"
    backend = _llvm(arch, toolchain) if target == "llvm" else _gpu(target, arch, toolchain)
    plans = []
    kernels: dict[str, KernelSource] = {}
    for number, graph in enumerate(graphs):
        try:
            plan = guarded(KernelFailed, what, backend.generator.plan_bundle, graph)
        except GPUError as error:
            raise error.at_step(number, *error._path) from None
        kernels |= {kernel.name: kernel for kernel in plan.kernels}
        plans.append(record_tables.written(plan.without_text()))
    code = guarded(KernelFailed, what, backend.code, list(kernels.values()), seconds)
    kind: type = type(hardware := backend.generator.options.hardware)
    built = Built(
        target,
        backend.arch,
        {name: getattr(hardware, name) for name in records.fields_of(kind)},
        execution_plan.VERSION,
        list(kernels),
        {name: text.encode() for name, text in code.sources.items()},
        code.binaries,
        code.toolchains,
    )
    return Compiled(plans, built)


def emitters_in(plan: bytes, built: Built) -> list[str]:
    """The emitter of each launch of a plan. One of another version cannot be read, and has none."""
    from gpudsl.compiler.plan import execution_plan

    if built.plan_version != execution_plan.VERSION:
        return []
    return [x.emitter for x in record_tables.read(execution_plan.ExecutionPlan, plan).launches]
