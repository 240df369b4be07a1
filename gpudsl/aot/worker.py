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
    """A signal ends it through its cleanups, and so ends a compiler that it has started."""
    target, arch, seconds = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.alarm(2 * math.ceil(float(seconds)) + 10)  # In case the service is gone.
    try:
        function = functions.read(sys.stdin.buffer.read())
        built = building.compiled(function.graph, target, arch or None, None, float(seconds))
        sys.stdout.buffer.write(bytes(bundles.packed(function, built)))
    except GPUError as error:
        sys.stdout.write(json.dumps(wire.sent(error)))
        sys.exit(FAILED)


if __name__ == "__main__":
    main()
