"""What `CUDA` and `Metal` share: each can run on the simulator in place of a device."""

from typing import ClassVar

from gpudsl.base.errors import InvalidArgument
from gpudsl.compiler.pipeline import Policy
from gpudsl.interpreters.gpu.interpreter import GPUInterpreter


class Simulable(GPUInterpreter):
    """A GPU interpreter that can be simulated. Its other options are those of `GPUInterpreter`.

    Args:
        simulate: Runs the same kernels and launches on the CPU, under checks.
        arch: The architecture to simulate.

    Raises:
        InvalidArgument: For an option that is out of range, or `arch` without `simulate`.
    """

    _backend: ClassVar[str]
    _simulated_by_default: ClassVar[str]

    def __init__(
        self,
        *,
        simulate: bool = False,
        arch: str | None = None,
        block_size: int | None = None,
        fast_math: bool = False,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        policy: Policy = "prefer_specialist",
        float64: bool = True,
    ) -> None:
        if arch is not None and not simulate:
            raise InvalidArgument(f"arch={arch!r} needs simulate=True: a real GPU has its own")
        self.simulate = bool(simulate)
        arch = self._simulated_by_default if arch is None else arch
        self.arch = self.profile(arch).arch if simulate else None
        super().__init__(
            block_size=block_size,
            fast_math=fast_math,
            debug=debug,
            cache=cache,
            memory_limit=memory_limit,
            policy=policy,
            float64=float64,
        )

    @property
    def name(self) -> str:  # type: ignore[override]
        """The back end's name, with `-sim` after it for a simulator."""
        return f"{self._backend}-sim" if self.simulate else self._backend
