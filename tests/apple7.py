"""Compiles generated Metal with Apple's compiler, which needs Xcode and no GPU.

    python -m tests.apple7 FOLDER

It writes the text for `apple7`, the M1's family, to `FOLDER/*.metal`, and gives each file to
`xcrun metal`. The Macs of hosted CI report an older family, so their runs never see this text.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import gpudsl as gd
from benchmarks.gpu_workloads import all_cases
from gpudsl.testing.conformance import elementwise_rules
from gpudsl.testing.conformance.definitions import DTYPES
from tests.fuzz.programs import Features, Program
from tests.gpus import traceable

# The driver's options before macOS 15, and from it on.
LANGUAGES = [
    "-std=macos-metal2.3 -fno-fast-math",
    "-std=metal3.2 -fmetal-math-mode=safe -fmetal-math-fp32-functions=precise",
]


def _elementwise(x):
    dtype = x.dtype.type
    names = [x for x in elementwise_rules.NAMES if elementwise_rules.numpys_dtype(x, dtype)]
    wide = [x for x in names if elementwise_rules.numpys_dtype(x, dtype) is gd.float64]
    return [elementwise_rules.apply(name, x, x[::-1]) for name in names if name not in wide]


def programs(random_programs):
    """The name of each program, its function and its arguments."""
    for name, case in all_cases().items():
        is_wide = case.workload.dtype == "float64"
        yield (
            name,
            *traceable(case.workload._replace(dtype="float32") if is_wide else case.workload),
        )
    for dtype in (each for each in DTYPES if each is not gd.float64):
        name = np.dtype(dtype).name
        yield f"elementwise_{name}", _elementwise, [gd.Spec((4099,), dtype)]
        yield f"matmul_{name}", gd.matmul, [gd.Spec((1000, 1000), dtype)] * 2
    for seed in range(random_programs):
        program = Program(seed, Features(float64=False))
        yield f"random_{seed}", program, program.arguments


def write(folder, random_programs):
    """Writes a file for each program, and gives their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, function, arguments in programs(random_programs):
        built = gd.build(function, *arguments, target="metal", arch="apple7", toolchain="none")
        paths.append(folder / f"{name}.metal")
        paths[-1].write_bytes(built.unwrap().files["sources/kernels.metal"])
    return paths


def _problem(path, language):
    """What the compiler says against a file, or None."""
    library = path.with_suffix(".metallib")
    library.unlink(missing_ok=True)
    command = ["xcrun", "--sdk", "macosx", "metal", *language.split(), "-o", library, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode or not library.exists():
        return f"{path} with {language}: status {done.returncode}\n{done.stderr}"
    return None


def problems(paths):
    """A message for each file and language version that does not compile."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [list(pool.map(partial(_problem, language=each), paths)) for each in LANGUAGES]
    return [problem for each in found for problem in each if problem]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--programs", type=int, default=100, help="how many random programs")
    options = parser.parse_args(arguments)
    paths = write(options.folder, options.programs)
    try:
        found = problems(paths)
    except FileNotFoundError:
        sys.exit(f"the text is in {options.folder}, but there is no xcrun: install Xcode on macOS")
    if found:
        sys.exit(
            "\n".join([*found, f"{len(found)} of {len(paths) * len(LANGUAGES)} builds failed"])
        )
    print(f"{len(paths)} files compiled, each in {len(LANGUAGES)} versions of the language")


if __name__ == "__main__":
    main()
