"""The vendors' compilers, really run. Only `xcrun` is a stand-in."""

import shutil
import sys

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.aot import toolchains
from gpudsl.interpreters import Metal, OpenCL
from gpudsl.testing.conformance.subject import value
from tests.aot import models
from tests.interpreters.test_opencl_driver import SOURCE
from tests.tools import require, script

KINDS = {each.name: each for each in toolchains.KINDS}
REAL = {
    "nvrtc": ("sm_80", "cu", b"\x7fELF"),
    "nvcc": ("sm_90", "cu", b"\x7fELF"),
    "hipcc": ("gfx90a", "hip", b"__CLANG_OFFLOAD_BUNDLE__"),
    "ocloc": ("tgllp", "cl", b"\x7fELF"),
    "clang": ("generic", "cl", b"BC"),
}


@pytest.fixture(params=REAL)
def tool(request):
    try:
        return toolchains.find(KINDS[request.param])
    except gd.DeviceUnavailable as error:
        if request.param == "nvcc" and not shutil.which("nvcc"):
            pytest.skip("nvcc is tested where it is installed")
        return require(None, error.message)


@pytest.mark.sweep
def test_each_builds_real_kernels_the_same_twice(tool):
    def both(x, w, *rest):
        return models.layers(x, w), models.everything(*rest)

    (arch, _, magic), kind = REAL[tool.kind.name], tool.kind
    options = {"target": kind.target, "arch": arch, "toolchain": kind.name}
    bundle = value(gd.build(both, *models.LAYERS, *models.arguments(), **options))
    assert bundle.files[f"binaries/kernels.{kind.suffix}"].startswith(magic)
    assert bundle.manifest["toolchains"] == {kind.name: tool.version}
    assert "attention" in bundle.manifest["emitters"]
    first, second = (value(gd.build(gd.nn.softmax, models.LAYERS[0], **options)) for _ in range(2))
    assert bytes(first) == bytes(second)


@pytest.mark.sweep
def test_each_says_which_line_is_wrong(tool):
    arch, suffix, _ = REAL[tool.kind.name]
    with pytest.raises(gd.KernelFailed, match=r"line 3: .*nonsense") as caught:
        tool.compile(f"kernels.{suffix}", "\n\nint f(void) { return nonsense; }\n", arch, 120)
    assert ("error", 3) in [each[:2] for each in caught.value.diagnostics]


XCRUN = f"""
case "$*" in
  "--sdk macosx metal --version") echo "Apple metal version 32023.98 (metalfe-32023.98)" ;;
  "--sdk macosx metal -std=macos-metal2.3 -fno-fast-math -o kernels.metallib kernels.metal")
    {shutil.which("cp")} kernels.metal kernels.metallib ;;
  *) exit 1 ;;
esac
"""


@pytest.mark.parametrize("interpreter", ["metal-sim"], indirect=True)
def test_xcrun_makes_a_library_that_the_driver_loads(interpreter, tmp_path, monkeypatch):
    x = np.float32([1, 2])
    script(tmp_path / "my tools" / "xcrun", XCRUN)
    by_path = value(gd.build(gd.negative, x, target="metal", toolchain=tmp_path / "my tools/xcrun"))
    monkeypatch.setenv("GPUDSL_XCRUN", str(tmp_path / "my tools/xcrun"))
    assert bytes(value(gd.build(gd.negative, x, target="metal"))) == bytes(by_path)
    assert by_path.manifest["toolchains"] == {"xcrun": "32023.98"}
    monkeypatch.setattr(Metal(simulate=True).driver(0), "build", None)
    assert value(value(gd.load(by_path, Metal(simulate=True)))(x)).tolist() == [-1, -2]


@pytest.mark.parametrize("interpreter", ["opencl"], indirect=True)
def test_opencl_loads_a_binary_of_its_own_device(interpreter):
    driver = OpenCL().driver(0)
    (kernel,) = driver.build(SOURCE, ["add"], debug=False)
    assert driver.load(kernel.program.get_info(0x1166)[0], ["add"])[0].function_name == "add"
    with pytest.raises(gd.KernelFailed):
        driver.load(b"no binary" * 9, ["add"])


def test_discovery(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("HIP_PATH", "ROCM_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert toolchains.choose("opencl", "generic") is None
    assert "install ROCm" in gd.build(gd.exp, 1.0, target="hip", arch="gfx90a").failure().message
    script(tmp_path / "rocm/bin/hipcc", "echo 'HIP version: 6.1.4'")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    assert toolchains.choose("hip", "gfx90a").version == "6.1.4"
    monkeypatch.setenv("GPUDSL_CLANG", str(tmp_path / "absent"))
    with pytest.raises(gd.DeviceUnavailable, match="absent was not found"):
        toolchains.choose("opencl", "generic")


@pytest.mark.parametrize(
    ("doing", "why"),
    [
        (f"{sys.executable} -c 'import time; time.sleep(99)'", "no answer in 0.5 seconds"),
        ("kill -SEGV $$", "status -11"),
        ("exit 0", "status 0"),
    ],
)
def test_a_compiler_that_hangs_crashes_or_writes_nothing(doing, why, tmp_path):
    script(tmp_path / "hipcc", f'[ "$1" = --version ] && echo "version 1" && exit\n{doing}')
    options = {"target": "hip", "arch": "gfx90a", "toolchain": tmp_path / "hipcc"}
    options["timeout"] = 0.5 if "sleep" in doing else 120
    error = gd.build(gd.exp, 1.0, **options).failure()
    assert (type(error), why in error.message) == (gd.KernelFailed, True)
