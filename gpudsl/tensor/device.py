"""The Array API's `device`: a placeholder, since a program chooses where a tensor is computed."""

from enum import Enum

from gpudsl.base.errors import InvalidArgument


class LazyDevice(Enum):
    """The value of `x.device`. It stands for whichever interpreter computes `x`."""

    ANY = "any"


def check_device(name: str, device: object) -> None:
    """Refuses a `device=` that tries to choose an interpreter."""
    if device is not None and device is not LazyDevice.ANY:
        raise InvalidArgument(
            f"{name}: a tensor is lazy, so its device is x.device or None, not {device!r}: "
            "choose where it is computed with program.on(...), or the on= of run and jit"
        )
