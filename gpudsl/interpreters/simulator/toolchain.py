"""Builds the simulator's runtime, and the kernels that it runs, with the host's C++ compiler.

Kernels are compiled with ThreadSanitizer's and UBSan's instrumentation, but linked against the
simulator's runtime, which implements those hooks to check each memory access.
"""

import atexit
import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from gpudsl.base.disk_cache import Store
from gpudsl.base.errors import DeviceUnavailable
from gpudsl.interpreters.simulator.errors import BuildError
from gpudsl.interpreters.simulator.glue import TEXT_FILE
from gpudsl.interpreters.simulator.text import Language

_HERE = Path(__file__).parent
_MAC = sys.platform == "darwin"
_INSTALL = "`xcode-select --install`" if _MAC else "`sudo apt install g++`"

_COMMON = ["-std=gnu++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-pipe"]
_COMMON += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-stack-protector"]
# An optimiser would drop or merge some of the accesses that are to be checked. It would also take
# longer than it saves, for all but the largest launches.
_KERNEL = [
    "-O0",
    "-nostdinc",
    "-fno-builtin",
    "-fsigned-char",
    "-fwrapv",
    "-fno-asynchronous-unwind-tables",
]
_KERNEL += ["-fno-sanitize=undefined"]  # Zig enables all of UBSan by default.
_KERNEL += ["-fsanitize=thread,integer-divide-by-zero,signed-integer-overflow"]
_KERNEL += ["-Wno-attributes", "-Werror=return-type", "-Wframe-larger-than=131072"]
_GCC = ["-fsanitize=bounds", "-Werror=frame-larger-than=131072", "-Werror=vla"]
# Clang would otherwise leave out the read in `x += y`.
_CLANG = ["-fsanitize=array-bounds", "-Werror=frame-larger-than", "-Werror=vla", "-Wno-pass-failed"]
_CLANG += ["-mllvm", "-tsan-instrument-read-before-write"]


def compiler() -> list[str]:
    """The host C++ compiler's command.

    Raises:
        DeviceUnavailable: There is none, or the simulator does not run on this kind of host.
    """
    if os.name != "posix" or platform.machine() not in ("x86_64", "aarch64", "arm64"):
        raise DeviceUnavailable("the simulators need Linux or macOS, on x86-64 or arm64")
    return list(_find(os.environ.get("CXX", "").strip(), os.environ.get("PATH")))


@cache
def _find(cxx: str, path: str | None) -> tuple[str, ...]:
    if cxx:
        try:
            name, *options = shlex.split(cxx)
        except ValueError as error:
            raise DeviceUnavailable(f"cannot read CXX={cxx}: {error}") from None
        if not (found := shutil.which(name, path=path)):
            raise DeviceUnavailable(f"CXX names {name}, which is not found: mend it or `unset CXX`")
        return (found, *options)
    for name in ("g++", "c++", "clang++"):
        if found := shutil.which(name, path=path):
            return (found,)
    if importlib.util.find_spec("ziglang"):
        return (sys.executable, "-m", "ziglang", "c++")
    raise DeviceUnavailable(
        f"the simulators need a C++ compiler: run {_INSTALL}, or `pip install ziglang`"
    )


def _run(*command: str | Path, folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip()[:4000]
        raise BuildError(message or f"{command[0]} ended with status {done.returncode}")
    return done.stdout.decode(errors="replace")


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="gpudsl-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _cache_folder() -> Path:
    """Where the runtime is kept: beside the disk cache's entries, or else in a temporary folder.

    Code is never loaded from a folder that belongs to another user.
    """
    with contextlib.suppress(OSError, RuntimeError):
        cache_folder = Store.of_user().folder
        cache_folder.mkdir(0o700, parents=True, exist_ok=True)
        folder = (cache_folder / "simulator").resolve()  # The compiler runs in another folder.
        folder.mkdir(0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if folder.stat().st_uid in (0, os.geteuid()):
            return folder
    return _scratch()


class Toolchain:
    """A C++ compiler, and the path of the simulator's runtime library as built by it."""

    def __init__(self, command: tuple[str, ...]) -> None:
        self._command = command
        try:
            version = _run(*command, "--version")
            self._clang = "clang" in version
            digest = hashlib.sha256(repr((command, version, platform.platform())).encode())
            for file in [Path(__file__), *sorted((_HERE / "runtime").iterdir())]:
                digest.update(file.read_bytes())
            self.runtime = _cache_folder() / f"runtime-{digest.hexdigest()[:24]}.so"
            self._ensure_runtime()
        except (BuildError, OSError) as error:
            raise DeviceUnavailable(
                f"{shlex.join(command)} cannot build the simulator: run {_INSTALL}, or set CXX to"
                f" g++ 11 or clang++ 14 or later\n{error}"
            ) from None

    def _ensure_runtime(self) -> None:
        if self.runtime.exists():
            return
        self.runtime.parent.mkdir(parents=True, exist_ok=True)
        # Its soname is its final path, to which it is renamed only once it is complete.
        soname = ["-Xlinker", "-install_name" if _MAC else "-soname", "-Xlinker", str(self.runtime)]
        with tempfile.TemporaryDirectory(dir=self.runtime.parent) as folder:
            built, source = Path(folder, "runtime.so"), _HERE / "runtime" / "runtime.cpp"
            libraries = [] if _MAC else ["-ldl", "-Wl,--no-as-needed", "-lm"]
            flags = [*_COMMON, "-O2", "-shared", *soname]
            _run(*self._command, *flags, source, "-o", built, *libraries)
            built.replace(self.runtime)

    def compile(self, folder: Path, unit: str, text: str, language: Language, *extra: str) -> Path:
        """Builds a shared library in an empty folder. The C++ `unit` includes the kernel `text`."""
        self._ensure_runtime()
        (folder / "unit.cpp").write_text(unit, "utf-8", "replace")
        (folder / TEXT_FILE).write_text(text, "utf-8", "replace")
        flags = [*_COMMON, *_KERNEL, *(_CLANG if self._clang else _GCC), *extra]
        if language == "metal":
            (folder / "metal_stdlib").touch()
            flags += [
                "-cl-single-precision-constant" if self._clang else "-fsingle-precision-constant"
            ]
        flags += ["-I.", f"-I{_HERE / 'device'}"]
        _run(*self._command, *flags, "-c", "unit.cpp", "-o", "unit.o", folder=folder)
        # Linking is a separate command, or the compiler would add the sanitizers' own libraries.
        bare = [] if _MAC else ["-nostdlib"]
        _run(
            *self._command, "-shared", *bare, "unit.o", self.runtime, "-o", "unit.so", folder=folder
        )
        return folder / "unit.so"

    def line_of(self, offset: int, unit: str, text: str, language: Language) -> int:
        """The line of `text` for a return address, given as an offset in its library, or 0.

        Line tables slow a build, so this compiles again with them. They do not change the code.
        """
        if not (tool := shutil.which("addr2line") or shutil.which("llvm-addr2line")):
            return 0
        try:
            with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
                library = self.compile(Path(folder), unit, text, language, "-gdwarf-4", "-g1")
                frames = _run(tool, "-i", "-e", library, hex(offset - 1))
        except (BuildError, OSError):
            return 0
        found = re.search(rf"{re.escape(TEXT_FILE)}:(\d+)", frames)
        return int(found[1]) if found else 0
