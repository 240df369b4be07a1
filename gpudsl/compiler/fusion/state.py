"""What fusion keeps track of as it walks a graph backwards: groups, buffers and pending uses."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from gpudsl.compiler.fusion.group import Element, FusionGroup
from gpudsl.compiler.fusion.indices import Index
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.facts import Analysis
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Reshape

Uses: TypeAlias = dict[FusionGroup, list[Index]]  # Which groups need a step, and at which indices.


class FusionState:
    """The state of the fusion of one graph or body.

    Attributes:
        groups: In reverse order of execution.
        temporaries: The bytes of each buffer that fusion has added.
        uses: For each step that has yet to be placed, an ordered set of its uses.
        stored: The steps that must go to a buffer.
    """

    def __init__(self, analysis: Analysis, limits: Limits) -> None:
        self.analysis, self.limits = analysis, limits
        self.steps, self.facts = analysis.steps, analysis.facts
        self.groups: list[FusionGroup] = []
        self.temporaries: list[int] = []
        self.uses: dict[int, dict[tuple[FusionGroup, Index], None]] = defaultdict(dict)
        self.stored = set(analysis.stored)

    def behind_reshapes(self, step_id: int) -> int:
        """The step that holds the same bytes as `step_id`, and is no `Reshape`."""
        while isinstance(self.steps[step_id].op, Reshape):
            (step_id,) = self.steps[step_id].operands
        return step_id

    def add_uses(self, group: FusionGroup, *elements: Element) -> None:
        """Records that `group` needs these elements."""
        for step_id, index in elements:
            self.uses[step_id][group, index] = None

    def new_group(self, shape: Shape) -> FusionGroup:
        """A group over a grid of `shape`, which runs before all that there are so far."""
        self.groups.append(FusionGroup(self.analysis, self.limits, shape, len(self.groups)))
        return self.groups[-1]

    def temporary(self, nbytes: int) -> Slot:
        """A new buffer."""
        self.temporaries.append(nbytes)
        return Slot("temporary", len(self.temporaries) - 1)

    def load(self, step_id: int, uses: Uses, buffer: Slot | None, copies: Sequence[Slot]) -> None:
        """Meets the uses of a step from `buffer`, and copies it to each of `copies`.

        A scalar argument or an `Iota` needs no buffer.
        """
        for slot in copies:
            group = self.new_group(self.steps[step_id].shape)
            uses[group].append(group.write(slot, step_id).index)
        for group, indices in uses.items():
            for index in indices:
                group.read(Element(step_id, index), buffer)
