"""NVRTC, which is a library, as a command that can be given a time limit and may crash.

Its arguments are `--version`, or else `ARCH SOURCE OUTPUT`.
"""

import sys
from pathlib import Path

from gpudsl.base.errors import GPUError
from gpudsl.interpreters.cuda.nvrtc import architectures, compile_cubin


def main() -> None:
    """Prints the version and the architectures, or compiles a source file to a cubin."""
    from cuda.bindings import nvrtc  # An optional dependency.

    if sys.argv[1] == "--version":
        print("V{1}.{2}".format(*nvrtc.nvrtcVersion()), *architectures(nvrtc))
        return
    arch, source, output = sys.argv[1:]
    try:
        cubin, _ = compile_cubin(nvrtc, Path(source).read_text(), arch, debug=False)
    except GPUError as error:
        sys.exit(str(error))
    Path(output).write_bytes(cubin)


if __name__ == "__main__":
    main()
