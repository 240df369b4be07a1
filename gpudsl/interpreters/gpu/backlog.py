"""The work that a device has yet to finish, and the memory that this keeps alive."""

from collections import deque
from collections.abc import Set
from typing import Generic, NamedTuple, TypeVar

W = TypeVar("W")

# The memory that queued work may hold before the host waits for the device.
MOST_BYTES = 1 << 30


class Held(NamedTuple):
    """An allocation's size, and a number that is unique while it lives. It holds no reference."""

    number: int
    nbytes: int


class Backlog(Generic[W]):
    """A queue of submitted work, oldest first. The driver does the locking and the waiting.

    `largest` is the device's limit on one allocation, a proxy for the size of its memory.
    """

    def __init__(self, largest: int) -> None:
        self._budget = min(MOST_BYTES, largest // 4)
        self._work: deque[tuple[W, Set[Held]]] = deque()
        self._users: dict[Held, int] = {}
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._work)

    def __getitem__(self, index: int) -> W:
        return self._work[index][0]

    @property
    def over_budget(self) -> bool:
        """Whether the work holds too many bytes. An allocation that it shares counts once."""
        return self._nbytes > self._budget

    def append(self, work: W, held: Set[Held]) -> None:
        """Adds work, with the allocations that it uses."""
        for allocation in held:
            if not (users := self._users.get(allocation, 0)):
                self._nbytes += allocation.nbytes
            self._users[allocation] = users + 1
        self._work.append((work, held))

    def popleft(self) -> W:
        """Removes the oldest work."""
        work, held = self._work.popleft()
        for allocation in held:
            if users := self._users.pop(allocation, 1) - 1:
                self._users[allocation] = users
            else:
                self._nbytes -= allocation.nbytes
        if not self._work:  # Repairs any count that an interrupt has left wrong.
            self.clear()
        return work

    def clear(self) -> None:
        """Removes all work."""
        self._work.clear()
        self._users.clear()
        self._nbytes = 0
