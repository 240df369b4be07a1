"""Finds the vendors' compilers and the simulators', and asks their versions."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from gpudsl.aot import toolchains
from gpudsl.aot.processes import output_of
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument

_SECONDS = 30

# Runs in a subprocess: if NVRTC were loaded here, `cuda` would then be bound to that copy.
_ASK_NVRTC = """
import ctypes, sys
if sys.argv[1]:
    path = sys.argv[1]
else:
    from cuda.bindings import nvrtc
    from cuda.pathfinder import load_nvidia_dynamic_lib
    nvrtc.nvrtcVersion()  # Where CUDA 12 and 13 are both installed, the bindings choose.
    path = load_nvidia_dynamic_lib("nvrtc").abs_path
major, minor = ctypes.c_int(), ctypes.c_int()
ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
print(f"{major.value}.{minor.value}", path, sep="\\n")
"""
_NVRTC_FILES = ("lib*/libnvrtc.so*", "targets/*/lib/libnvrtc.so*", "bin/**/nvrtc64_*.dll")
_GET_XCODE = "kernels run without it. To get it, install Xcode on macOS"


@dataclass(frozen=True)
class Tool:
    """A tool, with its version or else what is wrong."""

    name: str
    path: str | None = None
    version: str | None = None
    problem: str | None = None


def cuda_tools(home: Path | None) -> list[Tool]:
    """NVRTC and nvcc, from the toolkit at `home` or from wherever they are installed."""
    if home is None:
        return [_nvrtc(""), _nvcc(_located("nvcc"))]
    library = next((path for pattern in _NVRTC_FILES for path in sorted(home.glob(pattern))), None)
    compiler = shutil.which("nvcc", path=home / "bin")
    if not (library or compiler):
        raise InvalidArgument(f"{home} is not a CUDA toolkit: it has neither bin/nvcc nor NVRTC")
    nvrtc = _nvrtc(str(library)) if library else Tool("NVRTC", problem=f"not found in {home}")
    return [nvrtc, _nvcc(compiler)]


def metal_tools(sdk: Path | None) -> list[Tool]:
    """The SDK at `sdk` or else Xcode's own, and the Metal compiler that goes with it."""
    xcrun = _located("xcrun")
    found = _sdk(sdk) if sdk else _default_sdk(xcrun)
    if not (xcrun and found.path):
        return [found, Tool("Metal compiler", problem=f"not found; {_GET_XCODE}")]
    return [found, _versioned("Metal compiler", [xcrun, "--sdk", found.path, "metal"])]


def simulator_tools() -> list[Tool]:
    """The C++ compiler of `cuda-sim` and `metal-sim`."""
    from gpudsl.interpreters import simulator  # Here, so that other commands do not load it.

    try:
        return [_versioned("C++ compiler", simulator.compiler())]
    except DeviceUnavailable as error:
        return [Tool("C++ compiler", problem=error.message)]


def building_tools() -> list[Tool]:
    """The compilers that only `gpudsl build` uses."""
    tools = []
    for kind in (kind for kind in toolchains.KINDS if kind.target in ("hip", "opencl")):
        try:
            found = toolchains.find(kind)
            tools.append(Tool(kind.name, found.program, found.version))
        except DeviceUnavailable as error:
            tools.append(Tool(kind.name, problem=error.message))
    return tools


def _located(name: str) -> str | None:
    return toolchains.locate(next(kind for kind in toolchains.KINDS if kind.name == name))


def _nvrtc(library: str) -> Tool:
    try:
        output = output_of([sys.executable, "-c", _ASK_NVRTC, library], _SECONDS)
    except DeviceUnavailable as error:
        remedy = "not found: install gpudsl with its cuda extra, or cuda12 for a driver before 580"
        return Tool("NVRTC", library or None, problem=error.message if library else remedy)
    version, path = output.splitlines()[-2:]
    return Tool("NVRTC", os.path.normpath(path), version)


def _nvcc(path: str | None) -> Tool:
    if path is None:
        return Tool("nvcc", problem="not found; cuda compiles with NVRTC, and does not need it")
    return _versioned("nvcc", [path], r"V(\d[\d.]*)")


def _default_sdk(xcrun: str | None) -> Tool:
    if xcrun is None:
        return Tool("Metal SDK", problem=f"not found; {_GET_XCODE}")
    try:
        return _sdk(Path(output_of([xcrun, "--sdk", "macosx", "--show-sdk-path"], _SECONDS)))
    except (DeviceUnavailable, InvalidArgument) as error:
        return Tool("Metal SDK", problem=error.message)


def _sdk(path: Path) -> Tool:
    framework = "System/Library/Frameworks/Metal.framework"
    try:
        version = json.loads((path / "SDKSettings.json").read_bytes())["Version"]
    except (OSError, ValueError, LookupError, TypeError):
        version = None
    if not (version and (path / framework).is_dir()):
        raise InvalidArgument(
            f"{path} is not a macOS SDK, which has SDKSettings.json and {framework}:"
            " `xcrun --show-sdk-path` names one"
        )
    return Tool("Metal SDK", str(path), str(version))


def _versioned(name: str, command: list[str], pattern: str = r"(.+)") -> Tool:
    """Runs `command --version`, and takes the version from what it prints."""
    path = shlex.join(command)
    try:
        found = re.search(pattern, output_of([*command, "--version"], _SECONDS))
    except DeviceUnavailable as error:
        return Tool(name, path, problem=error.message)
    return Tool(name, path, found[1]) if found else Tool(name, path, problem="it gave no version")
