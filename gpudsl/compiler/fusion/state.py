"""What fusion keeps track of as it walks a graph backwards: kernels, buffers and unmet needs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from gpudsl.compiler.fusion.group import Draft, Element
from gpudsl.compiler.fusion.indices import Index
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.prepare import Prepared
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Reshape

Uses: TypeAlias = dict[Draft, list[Index]]


class Board:
    """The state of one fusion.

    Attributes:
        drafts: The last to run comes first.
        uses: For each step that has yet to be placed, which kernels need it, and at which index.
        stored: The steps that must go to a buffer.
    """

    def __init__(self, prepared: Prepared, limits: Limits) -> None:
        self.prepared, self.limits = prepared, limits
        self.steps, self.facts = prepared.graph.steps, prepared.facts
        self.drafts: list[Draft] = []
        self.temporaries: list[int] = []
        self.uses: dict[int, dict[tuple[Draft, Index], None]] = defaultdict(dict)
        self.stored = set(prepared.stored)

    def unshaped(self, at: int) -> int:
        """The step behind any reshapes, which move no data."""
        while isinstance(self.steps[at].op, Reshape):
            (at,) = self.steps[at].operands
        return at

    def need(self, draft: Draft, *elements: Element) -> None:
        """Notes uses."""
        for at, index in elements:
            self.uses[at][draft, index] = None

    def new_draft(self, at: int) -> Draft:
        """A kernel with the shape of step `at`, which runs before all that there are so far."""
        return self.draft_over(self.steps[at].shape)

    def draft_over(self, shape: Shape) -> Draft:
        """The same for any shape."""
        self.drafts.append(Draft(self.prepared, self.limits, shape, len(self.drafts)))
        return self.drafts[-1]

    def temporary(self, nbytes: int) -> Slot:
        """A new buffer."""
        self.temporaries.append(nbytes)
        return Slot("temporary", len(self.temporaries) - 1)

    def serve(self, at: int, uses: Uses, copies: Sequence[Slot], home: Slot | None) -> None:
        """Meets the uses of a step from where it already is, and copies it to `copies`."""
        for slot in copies:
            draft = self.new_draft(at)
            uses[draft].append(draft.write(slot, at).index)
        for draft, indices in uses.items():
            for index in indices:
                draft.read(Element(at, index), home)
