"""Sends every kernel that a simulator builds for conformance through real compilers too."""

import zlib

import pytest

from gpudsl.base.cache import Cache
from gpudsl.interpreters import simulator
from gpudsl.interpreters.gpu import device
from tests import nvidia
from tests.metal_checks import check_metal

# The suite's own, so that no kernel gets by because another test had built it.
_KERNELS, _PLANS = Cache(100_000), Cache(1000)
_ONE_IN = 8  # Sources that are compiled for older architectures as well.


@pytest.fixture(autouse=True)
def simulated_sources(request, monkeypatch):
    """What the test has had built so far, by language. It is all checked when the test ends."""
    if request.path.parent.name not in ("conformance", "built_in"):
        yield None
        return
    sources, build = {"cuda": set(), "metal": set()}, simulator.build

    def recording(text, language):
        sources[language].add(text)
        return build(text, language)

    monkeypatch.setattr(simulator, "build", recording)
    monkeypatch.setattr(device.GPUDevice.caches, "kernels", _KERNELS)
    monkeypatch.setattr(device.GPUDevice.caches, "plans", _PLANS)
    yield sources
    for text in sources["cuda"]:
        older = ["sm_80"] if "mma.sync" in text else ["sm_75", "sm_80"]
        for arch in ["sm_90", *(older if zlib.crc32(text.encode()) % _ONE_IN == 0 else [])]:
            cubin, _ = nvidia.cubin(text, arch)
            assert cubin.startswith(b"\x7fELF")
    if sources["metal"]:
        check_metal(sorted(sources["metal"]))
