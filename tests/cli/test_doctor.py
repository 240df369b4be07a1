"""`gpudsl doctor`, on interpreters and toolchains made for the purpose."""

import importlib
import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import gpudsl as gd
from gpudsl.cli import app, toolchains
from gpudsl.interpreters import CPU, DeviceInfo
from gpudsl.runtime import registry
from tests import nvidia
from tests.tools import require, script

command = importlib.import_module("gpudsl.cli.doctor")


class Absent(CPU):
    name = "absent"

    def devices(self):
        raise gd.DeviceUnavailable("absent needs `pip install thing[/extra]`")


class Flawed(CPU):
    """Its first device adds one to every answer, and its second does not open."""

    name = "flawed"

    def devices(self):
        return [DeviceInfo(at, self.name, f"part {at}", False) for at in range(3)]

    def open(self, device):
        if device == 1:
            raise gd.Other("no power")
        opened = super().open(device)
        if device == 0:
            opened.take = lambda buffer: buffer + 1
        return opened


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setattr(registry, "_loaded", {"absent": Absent(), "flawed": Flawed()})
    monkeypatch.setattr(command, "interpreter_names", lambda: ["absent", "cpu", "flawed"])
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, "")
    return lambda *args: CliRunner().invoke(
        app, ["doctor", *map(str, args)], env={"COLUMNS": "400"}
    )


def by_name(result, part):
    return {each["name"]: each for each in json.loads(result.stdout)[part]}


def test_each_device_is_tried_and_its_answer_checked(doctor):
    result = doctor("--json")
    found = by_name(result, "interpreters")
    assert result.exit_code == 0
    assert [each["status"] for each in found.values()] == ["unavailable", "ok", "failed"]
    wrong, dead, sound = (each["problem"] for each in found["flawed"]["devices"])
    assert wrong.startswith("a wrong answer")
    assert (dead, sound) == ("Other: no power", None)


def test_the_table_gives_remedies_verbatim(doctor):
    text = doctor().stdout
    assert "`pip install thing[/extra]`" in text
    assert "1: part 1: Other: no power" in text


def test_require_sets_the_exit_status(doctor, monkeypatch):
    monkeypatch.setenv("GPUDSL_BACKEND", "cpu")  # It must not be tried in their place.
    assert doctor("--require", "cpu").exit_code == 0
    result = doctor("--require", "cpu, flawed", "--require", "absent", "--json")
    assert (result.exit_code, json.loads(result.stdout)["unmet"]) == (1, ["absent", "flawed"])
    assert "not working: absent, flawed" in result.stderr
    for bad in ("cdua", ""):
        result = doctor("--require", bad)
        assert result.exit_code == 2
        assert "there are: absent, cpu, flawed" in result.stderr


@pytest.mark.parametrize("option", ["--cuda-home", "--metal-sdk"])
def test_a_wrong_path_is_a_usage_error(doctor, tmp_path, option):
    (tmp_path / "SDKSettings.json").write_text("[]")
    for path, message in [(tmp_path, "is not a"), (tmp_path / "absent", "does not exist")]:
        result = doctor(option, path)
        assert result.exit_code == 2
        assert message in result.stderr


def test_cuda_home_is_reported_and_used(doctor, tmp_path):
    major, minor = nvidia.nvrtc().nvrtcVersion()[1:]
    installed = by_name(doctor("--json"), "tools")["NVRTC"]
    assert installed["version"] == f"{major}.{minor}"
    home = tmp_path.resolve() / "a toolkit"
    script(home / "bin" / "nvcc", "echo 'Cuda compilation tools, release 13.0, V13.0.88'")
    (home / "lib64").mkdir()
    (library := home / "lib64" / "libnvrtc.so.13").symlink_to(installed["path"])
    tools = by_name(doctor("--json", "--cuda-home", home), "tools")
    assert tools["nvcc"]["version"] == "13.0.88"
    assert tools["NVRTC"] == installed | {"path": str(library)}
    assert os.environ["CUDA_PATH"] == str(home)


def test_a_broken_toolkit_is_reported(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libnvrtc.so").write_text("not a library")
    script(tmp_path / "bin" / "nvcc", "echo 'no licence' >&2; exit 3")
    nvrtc, nvcc = toolchains.cuda_tools(tmp_path)
    assert (nvrtc.version, nvcc.problem) == (None, "no licence")
    assert "libnvrtc.so" in nvrtc.problem
    script(tmp_path / "bin" / "nvcc", "exec sleep 60")
    monkeypatch.setattr(toolchains, "_SECONDS", 0.2)
    assert "no answer" in toolchains.cuda_tools(tmp_path)[1].problem


def test_the_metal_sdk_is_handed_to_xcrun(doctor, tmp_path, monkeypatch):
    sdk = tmp_path.resolve() / "MacOSX.sdk"
    (sdk / "System/Library/Frameworks/Metal.framework").mkdir(parents=True)
    (sdk / "SDKSettings.json").write_text('{"Version": "15.2"}')
    script(tmp_path / "xcrun", f'[ "$2" = macosx ] && echo "{sdk}" || echo "metal 32023 for $2"')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for options in ([], ["--metal-sdk", sdk]):
        tools = by_name(doctor("--json", *options), "tools")
        assert tools["Metal SDK"]["version"] == "15.2"
        assert tools["Metal compiler"]["version"] == f"metal 32023 for {sdk}"


def test_the_real_command_runs_the_real_interpreters():
    line = [sys.executable, "-m", "gpudsl", "doctor", "--json", "--require", "cpu,llvm"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=600, check=True)
    found = by_name(result, "interpreters")
    assert [name for name, each in found.items() if each["status"] == "failed"] == []
    for name in ("cuda-sim", "metal-sim", "opencl"):
        require(found[name]["status"] == "ok", found[name]["problem"])
    assert by_name(result, "tools")["C++ compiler"]["version"]


def test_it_reports_the_nvcc_that_a_build_would_use(tmp_path, monkeypatch):
    script(chosen := tmp_path / "my-nvcc", "echo 'release 12.4, V12.4.1'")
    monkeypatch.setenv("GPUDSL_NVCC", str(chosen))
    assert toolchains.cuda_tools(None)[1].version == "12.4.1"
