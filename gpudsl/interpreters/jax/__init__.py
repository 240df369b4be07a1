"""`jax`: the graph as written, handed to XLA. JAX itself is imported on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpudsl.base.errors import DeviceUnavailable, InvalidArgument
from gpudsl.graph.graph import Graph
from gpudsl.reports.plan import Plan
from gpudsl.runtime.interpreter import Deviation, DeviceInfo, Interpreter
from gpudsl.tracing.trace import Traceable

if TYPE_CHECKING:
    from gpudsl.interpreters.jax.device import XLADevice


class JAX(Interpreter):
    """Compiles graphs with XLA, for the devices of JAX's default platform.

    JAX's configuration is neither changed nor obeyed: float64 works without its x64 mode.

    Args:
        cache: False compiles afresh for every run.
        memory_limit: The most bytes that one session may have live.
        float64: False refuses float64 as Metal does, naming the line that brought it in.
    """

    name = "jax"
    multi_result_calls = complex_numbers = True

    def devices(self) -> list[DeviceInfo]:
        return [
            DeviceInfo(number, self.name, f"XLA on {device.device_kind}", device.platform == "cpu")
            for number, device in enumerate(_jax().local_devices())
        ]

    def open(self, device: int) -> "XLADevice":
        chosen = _jax().local_devices()[device]
        from gpudsl.interpreters.jax.device import XLADevice

        return XLADevice(chosen, self.cache)

    def deviations(self) -> frozenset[Deviation]:
        return frozenset({Deviation.FLUSHES_SUBNORMALS, Deviation.FLUSHES_FLOAT64_SUBNORMALS})

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        if arch is not None:
            raise InvalidArgument(f"jax plans only for its own devices, not for arch={arch!r}")
        return self.open(0).explain(graph)

    def function(self, f: Traceable[Any], *, check: bool) -> Callable[..., Any]:
        """What `gpudsl.to_jax` gives."""
        _jax()
        from gpudsl.interpreters.jax.function import as_function

        return as_function(f, check)


def _jax() -> Any:
    try:
        import jax
    except (ImportError, RuntimeError) as error:
        raise DeviceUnavailable(
            f"jax needs the jax extra, or `pip install jax` ({error})"
        ) from None
    return jax
