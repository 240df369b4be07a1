"""Run-time stand-ins for signatures.pyi, which holds the static types of the array functions.

`@typed(like.arithmetic)` gives a function the overloads of `arithmetic` in that stub. At run time
every such name is None, and `typed` does nothing.
"""

from collections.abc import Callable
from typing import Any


def typed(signature: object) -> Callable[[Any], Any]:
    """A decorator that gives a function the static type of `signature`."""
    return lambda function: function


def __getattr__(name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)
