"""The run-time half of signatures.pyi, where the static types of the array functions live."""

from collections.abc import Callable
from typing import Any


def typed(signature: object) -> Callable[[Any], Any]:
    """Gives a function the static type of `signature`, and leaves it as it is."""
    return lambda function: function


def __getattr__(name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)
