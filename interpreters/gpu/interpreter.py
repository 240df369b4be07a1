"""The part of a GPU interpreter that does not depend on the vendor."""

from abc import abstractmethod
from typing import ClassVar

from gpudsl.compiler.hardware import Profile
from gpudsl.compiler.pipeline import Policy
from gpudsl.effects.interpreter import Device, Interpreter

from .driver import Driver


class GPUInterpreter(Interpreter):
    """Schedules graphs for a profile, prints them in a dialect, and runs them through a driver."""

    dialect: ClassVar[object]

    def __init__(
        self,
        *,
        block_size: int | None = None,
        fast_math: bool = False,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        policy: Policy = "prefer_specialist",
    ) -> None:
        super().__init__(cache=cache, memory_limit=memory_limit)

    @abstractmethod
    def driver(self, device: int) -> Driver:
        """The process's one driver for the device with this id."""

    @abstractmethod
    def profile(self, arch: str) -> Profile:
        """The profile of a named architecture, with no need for a device or a library."""

    def open(self, device: int) -> Device:
        raise NotImplementedError
