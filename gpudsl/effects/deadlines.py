"""The timer of one run of a `timeout`, which cancels its scope."""

import math
import time

from gpudsl.base.cancellation import Bell, CancelScope
from gpudsl.base.threads import Worker
from gpudsl.runtime.regions import REGION, next_region


class Deadline:
    """It takes a thread only if no enclosing deadline comes sooner.

    Attributes:
        scope: That of the program which has the deadline.
    """

    def __init__(self, seconds: float, parent: CancelScope | None) -> None:
        self.scope = CancelScope(parent)
        self._outer, self._region = REGION.get(), (region := next_region())
        if region and region.script is not None:
            seconds = 0 if region.path in region.script else math.inf
        self._end = time.monotonic() + seconds
        self._is_stopped, self._bell = False, Bell()
        self._timer: Worker | None = None

    def start(self) -> None:
        """Enters the program's region, and starts the timer."""
        if self._region:
            REGION.set(self._region)
        if self._end <= time.monotonic():
            self.scope.cancel()
        elif self._end < self.scope.deadline:
            self.scope.deadline = self._end
            self._timer = Worker("timer", self._wait)
            self._timer.start()

    def stop(self) -> bool:
        """Undoes `start`, and says whether the deadline has passed."""
        has_passed = self._end <= time.monotonic()
        self._is_stopped = True
        self._bell.ring()
        self.scope.detach()
        if self._region:
            REGION.set(self._outer)
        if self._timer:
            self._timer.finish()
        return has_passed or self.scope.is_cancelled

    def note_expiry(self) -> None:
        """Records that the program has timed out, for a run that is to repeat this one."""
        if self._region:
            self._region.expired.add(self._region.path)

    def _wait(self) -> None:
        self._bell.wait(lambda: self._is_stopped, self._end)
        if not self._is_stopped:
            self.scope.cancel()
