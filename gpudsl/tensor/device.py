"""The one device that the Array API sees. Where a tensor is computed is a program's to say."""

from enum import Enum

from gpudsl.base.errors import InvalidArgument


class LazyDevice(Enum):
    """`x.device`. It stands for whichever interpreter comes to compute `x`."""

    ANY = "any"


def check_device(name: str, device: object) -> None:
    """Refuses a `device=` that tries to choose an interpreter."""
    if device is not None and device is not LazyDevice.ANY:
        raise InvalidArgument(
            f"{name}: a tensor is lazy, so its device is x.device or None, not {device!r}: "
            "choose where it is computed with program.on(...), or the on= of run and jit"
        )
