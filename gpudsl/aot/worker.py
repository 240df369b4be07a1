"""One compile for the service, in a process that may crash or be killed.

`python -m gpudsl.aot.worker TARGET ARCH SECONDS` reads a function, and writes a bundle or an error.
"""

import json
import math
import signal
import sys

from gpudsl.aot import building, bundles, functions, wire
from gpudsl.base.errors import GPUError

FAILED = 3


def main() -> None:
    """Compiles once. SIGTERM unwinds the stack, which kills any compiler that it has started."""
    target, arch, seconds = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.alarm(2 * math.ceil(float(seconds)) + 10)  # In case the service is gone.
    try:
        function = functions.read(sys.stdin.buffer.read())
        built = building.compile_locally(function.graph, target, arch or None, None, float(seconds))
        sys.stdout.buffer.write(bytes(bundles.pack(function, built)))
    except GPUError as error:
        sys.stdout.write(json.dumps(wire.encode(error)))
        sys.exit(FAILED)


if __name__ == "__main__":
    main()
