"""One compile for the service, in a process that may crash or be killed.

`python -m gpudsl.aot.worker TARGET ARCH SECONDS` reads a request's function or its list of
functions, and writes a bundle or an error.
"""

import json
import math
import signal
import sys

import numpy as np

from gpudsl.aot import backends, bundles, functions, signatures, wire
from gpudsl.aot.weights import Weights
from gpudsl.base import records
from gpudsl.base.errors import GPUError

FAILED = 3


def _variant(function: functions.Function, weights: Weights) -> bundles.Variant:
    held = (x for x in function.inputs if isinstance(x, functions.Captured))
    arrays = (
        None if data is None else weights.intern(np.frombuffer(data, dtype), owned=True)
        for _, dtype, data in held
    )
    return bundles.Variant(functions.without_data(function), tuple(arrays))


def _compile(text: bytes, target: str, arch: str | None, seconds: float) -> bundles.Bundle:
    """A bundle with an entry for each function. Those of a list are named `f0`, `f1` and so on."""
    is_list = isinstance(data := records.parsed(text), list)
    given = wire.decode_functions(data) if is_list else [functions.checked(data)]
    given = [x._replace(name=f"f{k}") if is_list else x for k, x in enumerate(given)]
    try:
        compiled = backends.compile_locally([x.graph for x in given], target, arch, None, seconds)
    except GPUError as error:
        error._path = error._path if is_list else error._path[1:]
        raise
    weights = Weights()
    variants = [_variant(function, weights) for function in given]
    return bundles.pack(list(map(signatures.of, given)), variants, weights, compiled)


def main() -> None:
    """Compiles once. SIGTERM unwinds the stack, which kills any compiler that it has started."""
    target, arch, seconds = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.alarm(2 * math.ceil(float(seconds)) + 10)  # In case the service is gone.
    try:
        bundle = _compile(sys.stdin.buffer.read(), target, arch or None, float(seconds))
        sys.stdout.buffer.write(bytes(bundle))
    except GPUError as error:
        sys.stdout.write(json.dumps(wire.encode(error)))
        sys.exit(FAILED)


if __name__ == "__main__":
    main()
