"""What fusion keeps track of as it walks a graph backwards: groups, buffers and pending uses."""

from collections import defaultdict
from collections.abc import Sequence, Set
from typing import TypeAlias

from gpudsl.compiler.fusion.group import Element, FusionGroup
from gpudsl.compiler.fusion.indices import Index
from gpudsl.compiler.fusion.launches import Slot, Storage
from gpudsl.compiler.fusion.updates import Updates
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.facts import Analysis
from gpudsl.graph.graph import Shape, Step

Uses: TypeAlias = dict[FusionGroup, list[Index]]  # Which groups need a step, and at which indices.


class FusionState:
    """The state of the fusion of one graph or body.

    Attributes:
        groups: In reverse order of execution.
        temporaries: The buffers that fusion has added.
        uses: For each step that has yet to be placed, an ordered set of its uses.
        owned: The numbers of the inputs that may be overwritten.
        in_place: The updates, loops and branches that may overwrite their base.
    """

    def __init__(self, updates: Updates, limits: Limits, owned: Set[int]) -> None:
        self.analysis, self.limits = Analysis(updates.graph), limits
        self.steps, self.facts = self.analysis.steps, self.analysis.facts
        self.analysis.stored |= updates.stored
        self.in_place, self.owned = updates.in_place, owned
        self.groups: list[FusionGroup] = []
        self.temporaries: list[Storage] = []
        self.uses: dict[int, dict[tuple[FusionGroup, Index], None]] = defaultdict(dict)

    def add_uses(self, group: FusionGroup, *elements: Element) -> None:
        """Records that `group` needs these elements."""
        for step_id, index in elements:
            self.uses[step_id][group, index] = None

    def new_group(self, shape: Shape, step_id: int | None = None) -> FusionGroup:
        """A group over `shape`, which runs before all so far. It may be for that whole step."""
        grid = None if step_id is None else self.analysis.epilogue_grids.get(step_id)
        self.groups.append(FusionGroup(self.analysis, self.limits, shape, len(self.groups), grid))
        return self.groups[-1]

    def temporary(self, step: Step) -> Slot:
        """A new buffer, for the value of `step`."""
        self.temporaries.append(Storage(step.nbytes, step.dtype))
        return Slot("temporary", len(self.temporaries) - 1)

    def load(self, step_id: int, uses: Uses, buffer: Slot | None, copies: Sequence[Slot]) -> None:
        """Meets the uses of a step from `buffer`, and copies it to each of `copies`.

        A scalar argument or an `Iota` needs no buffer.
        """
        for slot in copies:
            group = self.new_group(self.steps[step_id].shape)
            uses[group].append(group.write(slot, step_id).index)
            # The linker drops the copy of a buffer that can be given up, if it does nothing else.
            group.is_closed = buffer is not None and (
                buffer.kind != "input" or buffer.number in self.owned
            )
        for group, indices in uses.items():
            for index in indices:
                group.read(Element(step_id, index), buffer)
