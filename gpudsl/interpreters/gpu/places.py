"""Works out once what each run of a plan allocates, and where each of its buffers then lies."""

from collections.abc import Sequence

from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, Workspace
from gpudsl.interpreters.gpu.driver import Region

_NOWHERE = 0  # The source of an empty output.


class Places:
    """A place is an allocation and an offset in it. Buffers that a loop swaps have one each.

    A run's sources are None, then what it has allocated, and then its inputs. Each place starts
    in one of them.

    Attributes:
        sizes: The bytes of each allocation.
        sources: The source of each place.
        starts: The offset of each place in its source.
        regions: Where each buffer of the plan lies.
        outputs: The place that each output ends in.
        borrowed: The places of the inputs that a loop swaps among its buffers, and only reads.
    """

    def __init__(
        self,
        plan: ExecutionPlan,
        workspace: Sequence[Workspace],
        input_bytes: dict[int, int],
        output_bytes: Sequence[int],
    ) -> None:
        self.sizes: list[int] = []
        self.sources: list[int] = []
        self.starts: list[int] = []
        self.regions: dict[Slot, Region] = {}
        regions, sizes = self.regions, plan.workspace.sizes
        taken = {output: number for number, output in plan.aliases}
        for k, nbytes in enumerate(output_bytes):
            if k not in taken:
                regions[Slot("output", k)] = self._allocate(nbytes)
        for part in workspace:
            whole = self._allocate(part.size)
            for number, start in part.starts.items():
                regions[Slot("temporary", number)] = (
                    self._allocate(1)
                    if number in plan.flags  # The host reads only whole allocations.
                    else whole._replace(start=start, nbytes=sizes[number])
                )
        regions |= {Slot("temporary", x): self._allocate(sizes[x]) for x in plan.spares}
        for k, nbytes in input_bytes.items():
            regions[Slot("input", k)] = Region(self._add(len(self.sizes) + 1 + k), 0, nbytes, False)
        for k, number in taken.items():
            regions[Slot("output", k)] = regions[Slot("input", number)]._replace(written=True)
        regions |= {Slot("temporary", x): regions[Slot("input", k)] for x, k in plan.borrowed}
        regions |= {Slot("temporary", x): regions[Slot("output", k)] for x, k in plan.returned}
        for slot in (Slot("temporary", number) for number in plan.swapped):
            place, start, nbytes, written = regions[slot]
            regions[slot] = Region(self._add(self.sources[place], start), 0, nbytes, written)
        self.borrowed = [regions[Slot("input", k)].place for _, k in plan.borrowed]
        ends = {k: Slot("temporary", number) for number, k in plan.returned}
        slots = (ends.get(k, Slot("output", k)) for k in range(len(output_bytes)))
        self.outputs = [regions[slot].place for slot in slots]

    def _allocate(self, nbytes: int) -> Region:
        if nbytes:
            self.sizes.append(nbytes)
        return Region(self._add(len(self.sizes) if nbytes else _NOWHERE), 0, nbytes, True)

    def _add(self, source: int, start: int = 0) -> int:
        self.sources.append(source)
        self.starts.append(start)
        return len(self.sources) - 1
