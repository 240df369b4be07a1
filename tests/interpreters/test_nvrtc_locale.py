"""Compiling leaves the thread's locale as it was, though an old NVRTC changes it."""

import pytest

from tests import nvidia

SCRIPT = """
    import locale
    source = "__global__ void k() {}"
    compile_cubin(nvrtc, source, "sm_90", debug=False)
    print(locale.getencoding())
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"a.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    print(locale.getencoding())
"""


@pytest.mark.sweep
def test_the_oldest_nvrtc_does_not_change_the_encoding_of_files():
    guarded, unguarded = nvidia.with_oldest(SCRIPT, LC_ALL="C.UTF-8").split()
    assert guarded == "UTF-8" != unguarded
