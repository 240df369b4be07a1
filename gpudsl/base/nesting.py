"""How deep loops and branches may nest, and the Python stack that such a nest needs."""

import sys

MAX_NESTING = 200
SHALLOW = 8  # A nest up to this deep fits well within Python's default recursion limit.

_FRAMES = 50 * MAX_NESTING  # For each level, reading a record takes 20 frames and JAX about 40.


def deepen_stack() -> None:
    """Raises Python's recursion limit to what the deepest nest needs.

    Passes, interpreters, `==` and `pickle` all recurse into bodies, at any later time and in any
    thread. So the limit is not lowered again.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
