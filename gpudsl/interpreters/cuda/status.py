"""The statuses that CUDA's driver API returns, and the exception that carries one."""

from typing import Any

# The runtime and the driver number their errors alike. These mean that a kernel went wrong
# (a bad address or instruction, a timeout, a trap), whichever later call reports them.
KERNEL_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})
NO_MEMORY, NOT_READY = 2, 600


class CallError(Exception):
    """A call of the driver API has returned `status`. `what` says more exactly what was tried."""

    def __init__(self, api: Any, status: Any, what: str = "") -> None:
        text = api.cuGetErrorString(status)[1] or b"unknown error"
        super().__init__(f"{text.decode(errors='replace')} (CUDA error {int(status)})")
        self.status, self.what = int(status), what


def check(api: Any, result: tuple[Any, ...]) -> Any:
    """The value, if any, that follows the status in what a call of `api` has returned."""
    if result[0]:
        raise CallError(api, result[0])
    return result[-1]


def new_event(api: Any) -> Any:
    """An event that records no time."""
    return check(api, api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
