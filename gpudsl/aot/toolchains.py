"""The vendors' compilers, behind one interface: find one, ask its version, and compile a source."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpudsl.aot.processes import output_of, python_environment, run_tool
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, KernelFailed, Unsupported

_VERSION_SECONDS = 30
_DIAGNOSTIC = re.compile(
    r"^[^\s(:]*(?:\((\d+)\)|:(\d+):\d+): *(?:catastrophic |fatal )?(error|warning)[^:\n]*: *(.*)$",
    re.MULTILINE,
)


class Kind(NamedTuple):
    """How to find and call one vendor's compiler.

    Attributes:
        programs: Its names on the path, best first.
        variable: The environment variable that gives its path.
        home_variables: Those that give a folder with it in `bin`.
        prefix: The arguments that always come first.
        arguments: Those that compile `{source}` for `{arch}` to `{output}`, with exact arithmetic.
        suffix: Of its binaries.
        arch_pattern: Matches the architectures that it may be asked for.
        version_arguments: Make it print its version, which the pattern `version` finds.
    """

    name: str
    target: str
    programs: tuple[str, ...]
    variable: str
    arguments: str
    suffix: str
    remedy: str
    arch_pattern: str = ".*"
    home_variables: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()
    version_arguments: tuple[str, ...] = ("--version",)
    version: str = r"version:? (\d[\w.\-]*)"
    environment: Mapping[str, str] = {}


KINDS = (
    Kind(
        "nvrtc",
        "cuda",
        (sys.executable,),
        "",
        "{arch} {source} {output}",
        "cubin",
        "install gpudsl with its nvrtc extra",
        prefix=("-m", "gpudsl.aot.nvrtc"),
        environment=python_environment(),
        version=r"V(\d[\d.]*)",
    ),
    Kind(
        "nvcc",
        "cuda",
        ("nvcc",),
        "GPUDSL_NVCC",
        "--cubin --gpu-architecture={arch} --std=c++17 --fmad=false --ftz=false --prec-div=true "
        "--prec-sqrt=true -o {output} {source}",
        "cubin",
        "install NVIDIA's CUDA toolkit",
        home_variables=("CUDA_PATH", "CUDA_HOME"),
        version=r"V(\d[\d.]*)",
    ),
    Kind(
        "xcrun",
        "metal",
        ("xcrun",),
        "GPUDSL_XCRUN",
        "-std=macos-metal2.3 -fno-fast-math -o {output} {source}",
        "metallib",
        "install Xcode on macOS",
        prefix=("--sdk", "macosx", "metal"),
    ),
    Kind(
        "hipcc",
        "hip",
        ("hipcc",),
        "GPUDSL_HIPCC",
        "--genco --offload-arch={arch} -O3 -std=c++17 -w -ffp-contract=off -cuid=gpudsl "
        "-fno-gpu-flush-denormals-to-zero -fhip-fp32-correctly-rounded-divide-sqrt "
        "-o {output} {source}",
        "hsaco",
        "install ROCm, or Debian's hipcc",
        home_variables=("HIP_PATH", "ROCM_PATH"),
        environment={"HIP_PLATFORM": "amd"},  # Else it hands over to nvcc, where there is one.
    ),
    Kind(
        "ocloc",
        "opencl",
        ("ocloc",),
        "GPUDSL_OCLOC",
        "compile -file {source} -device {arch} -output {output} -output_no_suffix "
        "-options -cl-fp32-correctly-rounded-divide-sqrt",
        "bin",
        "install Intel's compute runtime, or Debian's intel-opencl-icd",
        arch_pattern="(?!generic).*",
        version_arguments=("query", "OCL_DRIVER_VERSION"),
        version=r"(\d[\d.]+)",
    ),
    Kind(
        "clang",
        "opencl",
        ("clang", *(f"clang-{number}" for number in range(25, 13, -1))),
        "GPUDSL_CLANG",
        "-x cl -cl-std=CL1.2 -target spir64 -O2 -w -cl-fp32-correctly-rounded-divide-sqrt "
        "-emit-llvm -c -o {output} {source}",
        "bc",
        "install clang 14 or later",
        arch_pattern="generic.*",
    ),
)


class Diagnostic(NamedTuple):
    """An `error` or a `warning` of a compiler, about a line of the kernels' source."""

    severity: str
    line: int
    message: str


def diagnostics(log: str) -> list[Diagnostic]:
    """Parses a compiler's log, with locations in clang's form or in NVIDIA's."""
    return [Diagnostic(kind, int(a or b), text) for a, b, kind, text in _DIAGNOSTIC.findall(log)]


class Toolchain(NamedTuple):
    """An installed compiler that works. `architectures` is empty if it does not list them."""

    kind: Kind
    program: str
    version: str
    architectures: tuple[str, ...] = ()

    def supports(self, arch: str) -> bool:
        """Whether it can compile for `arch`, as far as it says."""
        is_listed = not self.architectures or arch in self.architectures
        return is_listed and bool(re.fullmatch(self.kind.arch_pattern, arch))

    def compile(self, name: str, source: str, arch: str, seconds: float) -> bytes:
        """The binary for a file with this name and text.

        Raises:
            KernelFailed: With the compiler's own `diagnostics`.
        """
        kind, output = self.kind, f"kernels.{self.kind.suffix}"
        words = [x.format(arch=arch, source=name, output=output) for x in kind.arguments.split()]
        command = [self.program, *kind.prefix, *words]
        with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
            Path(folder, name).write_text(source)
            try:
                done = run_tool(command, seconds, folder, kind.environment)
            except DeviceUnavailable as stopped:
                raise KernelFailed(f"{kind.name} failed: {stopped.message}") from None
            written = [path for x in (output, "kernels") if (path := Path(folder, x)).is_file()]
            if not done.returncode and written and written[0].stat().st_size:
                return written[0].read_bytes()
        log = (done.stdout + done.stderr).strip()
        found = diagnostics(log)
        errors = [f"line {x.line}: {x.message}" for x in found if x.severity == "error"]
        why = "\n".join(errors[:10]) or log[-2000:] or f"it ended with status {done.returncode}"
        error = KernelFailed(f"{kind.name} failed for {arch}: {why}")
        error.diagnostics = found  # type: ignore[attr-defined]
        raise error


def locate(kind: Kind, path: str | None = None) -> str | None:
    """The compiler's program: at `path`, or where its variables say, or on `PATH`."""
    path = path or os.environ.get(kind.variable)
    bins = [os.path.join(home, "bin") for x in kind.home_variables if (home := os.environ.get(x))]
    places = (shutil.which(name, path=x) for x in (*bins, None) for name in kind.programs)
    return shutil.which(path) if path else next(filter(None, places), None)


def find(kind: Kind, path: str | None = None) -> Toolchain:
    """The compiler that `locate` gives, if it works. Raises `DeviceUnavailable`."""
    if (program := locate(kind, path)) is None:
        wanted = path or os.environ.get(kind.variable) or kind.name
        raise DeviceUnavailable(f"{wanted} was not found: {kind.remedy}")
    program = os.path.abspath(program)
    try:
        with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
            command = [program, *kind.prefix, *kind.version_arguments]
            output = output_of(command, _VERSION_SECONDS, folder, kind.environment)
            output += "".join(file.read_text(errors="replace") for file in Path(folder).iterdir())
    except DeviceUnavailable as error:
        raise DeviceUnavailable(
            f"{kind.name} does not work ({error.message}): {kind.remedy}"
        ) from None
    if not (version := re.search(kind.version, output)):
        raise DeviceUnavailable(f"{program} gave no version, so it is not {kind.name}")
    return Toolchain(kind, program, version[1], tuple(re.findall(r"\bsm_\d+\b", output)))


def choose(target: str, arch: str, wanted: str | None = None) -> Toolchain | None:
    """The toolchain that `wanted` names or is the path of, or else the first that works.

    None for a target whose drivers compile text, if there is no toolchain or `wanted` is `none`.
    """
    kinds = [kind for kind in KINDS if kind.target == target]
    is_optional, path = target in ("metal", "opencl"), None
    if wanted == "none" and is_optional:
        return None
    if wanted is not None:
        path = None if wanted in (kind.name for kind in kinds) else wanted
        names = ", ".join(kind.name for kind in kinds)
        kinds = [kind for kind in kinds if os.path.basename(wanted).startswith(kind.name)]
        if not kinds:
            raise InvalidArgument(
                f"the toolchain for {target} is {names} or its path, not {wanted!r}"
            )
    problems = []
    for kind in (x for x in kinds if re.fullmatch(x.arch_pattern, arch)):
        try:
            if (found := find(kind, path)).supports(arch):
                return found
            problems.append(f"{kind.name} {found.version} does not have {arch}")
        except DeviceUnavailable as error:
            if os.environ.get(kind.variable):  # The user chose it, so there is no fallback.
                raise
            problems.append(error.message)
    if wanted is None and is_optional:
        return None
    if not problems:
        raise Unsupported(f"{wanted} does not build for {arch}")
    raise DeviceUnavailable(f"nothing here builds for {arch}: {'; '.join(problems)}")
