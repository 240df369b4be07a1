"""The default target warns once when it runs on something slower than the machine could."""

import ctypes.util
import sys

import pytest

import gpudsl as gd
from gpudsl.interpreters import CUDA, Metal, cuda, metal
from gpudsl.runtime import registry, session
from tests.fakes import Fake


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Mocks a machine on which neither `cuda` nor `metal` works."""

    def make(*, reason="no cupy", driver=False, pci=None, platform="linux", visible="0"):
        def unavailable(_):
            raise gd.DeviceUnavailable(reason)

        for module, kind in ((cuda, CUDA), (metal, Metal)):
            monkeypatch.setattr(module, "_runtime", unavailable)
            monkeypatch.setitem(registry._loaded, kind().name, kind())
        gd.run(gd.pure(None), "llvm").unwrap()  # It loads before the platform changes.
        library = ctypes.util.find_library("m") if driver else str(tmp_path / "absent.so")
        monkeypatch.setattr(cuda.libraries, "_DRIVER_LIBRARY", library)
        monkeypatch.setattr(cuda.libraries, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        (tmp_path / "slot").mkdir()
        for name, value in zip(("vendor", "class"), pci or (), strict=False):
            (tmp_path / "slot" / name).write_text(f"{value}\n")
        session._warn_once_if_slower.cache_clear()

    return make


def backend(on=None):
    return gd.run(gd.active_backend(), on).unwrap()


@pytest.mark.parametrize(
    ("setting", "passed_over"),
    [
        ({}, None),
        ({"driver": True}, "cuda"),
        ({"driver": True, "reason": "CUDA has no device (cudaErrorNoDevice)"}, None),
        ({"driver": True, "visible": ""}, None),
        ({"pci": ("0x10de", "0x030200")}, "cuda"),
        ({"pci": ("0x10de", "0x060400")}, None),
        ({"pci": ("0x8086", "0x030000")}, None),
        ({"platform": "darwin"}, "metal"),
        ({"platform": "darwin", "reason": "Metal has no usable GPU here"}, None),
    ],
)
def test_only_a_gpu_that_is_present_gets_a_warning(machine, setting, passed_over, caplog):
    machine(**setting)
    assert backend(["cuda", "metal", "llvm"]) == backend("llvm") == "llvm"
    assert not caplog.records
    assert backend() == backend() == "llvm"
    assert len(caplog.records) == bool(passed_over)
    assert not passed_over or f"{passed_over} is unavailable: no cupy" in caplog.text


def test_falling_to_the_oracle_gets_a_warning(machine, monkeypatch, caplog):
    machine()
    monkeypatch.setitem(registry._loaded, "llvm", Fake(open=gd.DeviceUnavailable("no llvmlite")))
    with monkeypatch.context() as patch:
        patch.setitem(registry._loaded, "cuda", Fake("cuda"))
        assert {x.backend for x in gd.run(gd.list_devices()).unwrap()} == {"cuda", "cpu"}
        assert not caplog.records
    assert backend() == backend() == "cpu"
    (record,) = caplog.records
    assert "oracle: no llvmlite" in record.getMessage()
