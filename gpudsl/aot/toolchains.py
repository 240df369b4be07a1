"""The vendors' compilers, behind one interface: find one, ask its version, and compile a source."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpudsl.aot.processes import finished, output_of
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, KernelFailed, Unsupported

_ASKING_SECONDS = 30
_DIAGNOSTIC = re.compile(
    r"^[^\s(:]*(?:\((\d+)\)|:(\d+):\d+): *(?:catastrophic |fatal )?(error|warning)[^:\n]*: *(.*)$",
    re.MULTILINE,
)
# NVRTC is a library. In a process of its own it can be given a time limit, and may crash.
_NVRTC = """
import sys
from cuda.bindings import nvrtc
from gpudsl.interpreters.cuda.nvrtc import architectures, compile_cubin
if sys.argv[1] == "--version":
    print("V{1}.{2}".format(*nvrtc.nvrtcVersion()), *architectures(nvrtc))
    sys.exit()
arch, source, output = sys.argv[1:]
try:
    cubin, _ = compile_cubin(nvrtc, open(source).read(), arch, debug=False)
except Exception as error:
    sys.exit(str(error))
open(output, "wb").write(cubin)
"""


class Kind(NamedTuple):
    """One toolchain, wherever it is installed.

    Attributes:
        programs: Its names on the path, best first.
        variable: Gives its path outright. Each of `homes` gives a folder with it in `bin`.
        before: The arguments that always come first.
        arguments: Those that compile `{source}` for `{arch}` to `{output}`, with exact arithmetic.
        suffix: Of its binaries.
        takes: Matches the architectures that are its business.
        asking: The arguments that print its version, which `version` matches.
    """

    name: str
    target: str
    programs: tuple[str, ...]
    variable: str
    arguments: str
    suffix: str
    remedy: str
    takes: str = ".*"
    homes: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    asking: tuple[str, ...] = ("--version",)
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
        before=("-c", _NVRTC),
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
        homes=("CUDA_PATH", "CUDA_HOME"),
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
        before=("--sdk", "macosx", "metal"),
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
        homes=("HIP_PATH", "ROCM_PATH"),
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
        takes="(?!generic).*",
        asking=("query", "OCL_DRIVER_VERSION"),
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
        takes="generic.*",
    ),
)


class Diagnostic(NamedTuple):
    """An `error` or a `warning` of a compiler, about a line of the kernels' source."""

    severity: str
    line: int
    message: str


def diagnostics(log: str) -> list[Diagnostic]:
    """Those in a log, whether it spells a place as clang does or as NVIDIA does."""
    return [Diagnostic(kind, int(a or b), text) for a, b, kind, text in _DIAGNOSTIC.findall(log)]


class Toolchain(NamedTuple):
    """One that works. `architectures` is empty if it does not say which it has."""

    kind: Kind
    program: str
    version: str
    architectures: tuple[str, ...] = ()

    def supports(self, arch: str) -> bool:
        """Whether it is worth trying."""
        return bool(re.fullmatch(self.kind.takes, arch)) and arch in (self.architectures or [arch])

    def compile(self, name: str, source: str, arch: str, seconds: float) -> bytes:
        """The binary for a file with this name and text.

        Raises:
            KernelFailed: With the compiler's own `diagnostics`.
        """
        kind, output = self.kind, f"kernels.{self.kind.suffix}"
        words = (
            each.format(arch=arch, source=name, output=output) for each in kind.arguments.split()
        )
        with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
            Path(folder, name).write_text(source)
            try:
                done = finished(
                    [self.program, *kind.before, *words], seconds, folder, kind.environment
                )
            except DeviceUnavailable as stopped:
                raise KernelFailed(f"{kind.name} failed: {stopped.message}") from None
            made = [
                each for each in (Path(folder, output), Path(folder, "kernels")) if each.is_file()
            ]
            if not done.returncode and made and made[0].stat().st_size:
                return made[0].read_bytes()
        log = (done.stdout + done.stderr).strip()
        found = diagnostics(log)
        errors = [f"line {x.line}: {x.message}" for x in found if x.severity == "error"]
        why = "\n".join(errors[:10]) or log[-2000:] or f"it ended with status {done.returncode}"
        error = KernelFailed(f"{kind.name} failed for {arch}: {why}")
        error.diagnostics = found  # type: ignore[attr-defined]
        raise error


def locate(kind: Kind, path: str | None = None) -> str | None:
    """Its program: at `path`, or where its variables say, or on the path."""
    path = path or os.environ.get(kind.variable)
    bins = [os.path.join(home, "bin") for x in kind.homes if (home := os.environ.get(x))]
    places = (shutil.which(name, path=x) for x in (*bins, None) for name in kind.programs)
    return shutil.which(path) if path else next(filter(None, places), None)


def find(kind: Kind, path: str | None = None) -> Toolchain:
    """The one that `locate` gives, if it works. Raises `DeviceUnavailable`."""
    if (program := locate(kind, path)) is None:
        wanted = path or os.environ.get(kind.variable) or kind.name
        raise DeviceUnavailable(f"{wanted} was not found: {kind.remedy}")
    program = os.path.abspath(program)
    try:
        with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
            command = [program, *kind.before, *kind.asking]
            said = output_of(command, _ASKING_SECONDS, folder, kind.environment)
            said += "".join(each.read_text(errors="replace") for each in Path(folder).iterdir())
    except DeviceUnavailable as error:
        raise DeviceUnavailable(
            f"{kind.name} does not work ({error.message}): {kind.remedy}"
        ) from None
    if not (version := re.search(kind.version, said)):
        raise DeviceUnavailable(f"{program} gave no version, so it is not {kind.name}")
    return Toolchain(kind, program, version[1], tuple(re.findall(r"\bsm_\d+\b", said)))


def choose(target: str, arch: str, wanted: str | None = None) -> Toolchain | None:
    """The first that works, or the one that is `wanted`, by name or by path.

    None for a target whose drivers compile text, if there is no toolchain or `wanted` is `none`.
    """
    kinds = [each for each in KINDS if each.target == target]
    may_lack, path = target in ("metal", "opencl"), None
    if wanted == "none" and may_lack:
        return None
    if wanted is not None:
        path = None if wanted in (each.name for each in kinds) else wanted
        names = ", ".join(each.name for each in kinds)
        kinds = [each for each in kinds if os.path.basename(wanted).startswith(each.name)]
        if not kinds:
            raise InvalidArgument(
                f"the toolchain for {target} is {names} or its path, not {wanted!r}"
            )
    problems = []
    for kind in (each for each in kinds if re.fullmatch(each.takes, arch)):
        try:
            if (found := find(kind, path)).supports(arch):
                return found
            problems.append(f"{kind.name} {found.version} does not have {arch}")
        except DeviceUnavailable as error:
            if os.environ.get(kind.variable):  # It was asked for, so it is not to be done without.
                raise
            problems.append(error.message)
    if wanted is None and may_lack:
        return None
    if not problems:
        raise Unsupported(f"{wanted} does not build for {arch}")
    raise DeviceUnavailable(f"nothing here builds for {arch}: {'; '.join(problems)}")
