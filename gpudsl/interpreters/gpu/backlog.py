"""The work that a device has yet to finish, and the memory that this keeps alive."""

from collections import Counter, deque
from collections.abc import Set
from typing import Generic, NamedTuple, TypeVar

W = TypeVar("W")

# How far a host that never reads may run ahead of the device.
MOST_BYTES = 1 << 30


class Held(NamedTuple):
    """An allocation, by a number that no other has while it lives. This does not keep it alive."""

    number: int
    nbytes: int


class Backlog(Generic[W]):
    """Work in the order that it runs. Its owner does the locking and the waiting.

    `largest` is the device's limit on one allocation, which stands for the size of its memory.
    """

    def __init__(self, largest: int) -> None:
        self._budget = min(MOST_BYTES, largest // 4)
        self._work: deque[tuple[W, Set[Held]]] = deque()
        self._users: Counter[Held] = Counter()
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._work)

    def __getitem__(self, at: int) -> W:
        return self._work[at][0]

    @property
    def over_budget(self) -> bool:
        """Whether the work holds too many bytes. An allocation that it shares counts once."""
        return self._nbytes > self._budget

    def append(self, work: W, held: Set[Held]) -> None:
        """Adds the newest work."""
        self._nbytes += sum(each.nbytes for each in held if each not in self._users)
        self._users.update(held)
        self._work.append((work, held))

    def popleft(self) -> W:
        """Forgets the oldest work."""
        work, held = self._work.popleft()
        for each in held:
            self._users[each] -= 1
            if not self._users[each]:
                del self._users[each]
                self._nbytes -= each.nbytes
        if not self._work:  # So a count that an interrupt has upset does not stay wrong.
            self.clear()
        return work

    def clear(self) -> None:
        """Forgets all of it."""
        self._work.clear()
        self._users.clear()
        self._nbytes = 0
