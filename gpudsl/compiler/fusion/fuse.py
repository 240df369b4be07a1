"""Fusion: decides where each value of a lowered graph is computed.

The graph is walked from its outputs back. Each step then knows all of its *uses*: which fusion
groups need it, and at which index. It is put in the first of these places that suits it:

1. inline, in the outermost loop that binds its index, unless that would repeat real work;
2. in a table: scratch memory that is filled once for each row, and then looked up;
3. inline after all, where recomputing it costs less than a trip through the device's memory;
4. inline even at a cost, if it is oversized: far larger than the data that it is computed from;
5. in a buffer, written by a group that it joins or starts.

Every user of a reduction sees the same bits. Only an oversized one is computed twice, and then each
copy takes its terms in order.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.fusion.affine import Affine, path
from gpudsl.compiler.fusion.block_scans import add_scan, can_scan
from gpudsl.compiler.fusion.group import Element, FusionGroup
from gpudsl.compiler.fusion.indices import BUFFER, ZERO, Index, axes_in, is_flat, may_overrun
from gpudsl.compiler.fusion.launches import Fused, Slot
from gpudsl.compiler.fusion.materialised import MaterialisedOp, Materialiser, OpaqueGroup
from gpudsl.compiler.fusion.outline import outline
from gpudsl.compiler.fusion.rowwise import add_rowwise, can_be_epilogue
from gpudsl.compiler.fusion.state import FusionState, Uses
from gpudsl.compiler.fusion.updates import Updates, order_updates
from gpudsl.compiler.hardware import SHORTEST_TILED_SIDE, TINY, Limits
from gpudsl.compiler.lower.facts import (
    behind_reshapes,
    behind_views,
    is_expanded,
    is_update,
    last_long_axis,
    squeezed,
    widened_halves,
)
from gpudsl.compiler.lower.ops import (
    BlockCall,
    BlockResult,
    Contraction,
    DigitView,
    ProgramResult,
    Reduction,
    Rowwise,
    ScalarArgument,
    WindowedContraction,
)
from gpudsl.compiler.lower.scan_ops import BlockScan
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import (
    Assemble,
    Control,
    Gather,
    Input,
    Iota,
    Map,
    Reshape,
    Result,
    View,
)

_TABLE_COST = 16  # A trip through scratch, in additions. Less work than this is simply repeated.
_MOST_USES = 32  # Repeated stencils multiply the uses of a value; past this it is stored.
_BYTES_PER_STORE_COST = 1 << 20  # Each that recomputing saves is worth one more `store_cost`.
# An oversized value with so many times the elements of its data may be computed twice more at any
# cost, as the forces between all pairs of points are: for the rows, the columns and the total.
_VAST_EXPANSION, _VAST_REPEATS = 256, 2
_CACHED_BYTES = 1 << 20  # A value of no more bytes is cheap to store.
_MOST_PIECES = 9  # Those of a matrix that is padded on all sides.
_MOST_CHOICES = 2 * _TABLE_COST  # Among an assembly's parts, repeated for each of its elements.
_PIECE_COST = 256  # A part that takes more additions for each element is not worth a border.
_MOST_MASK_STEPS = 32  # That are searched for the positions behind a mask.
_ONCE = 1.001  # Counts of evaluations are floats, since chunks have a mean length.


def fuse(graph: Graph, limits: Limits, owned: Set[int] = frozenset()) -> Fused:
    """The kernels that compute a lowered graph. The time taken is about linear in its size.

    `owned` has the numbers of the inputs that it may overwrite, such as the carry of a loop's body.
    """
    fuser = _Fuser(order_updates(graph, owned), limits, owned)
    for step_id in reversed(range(len(graph.steps))):
        if (
            step_id in fuser.uses
            or step_id in fuser.outputs
            or step_id in fuser.materialiser.results
        ):
            fuser.place(step_id)
        if step_id in fuser.in_place:
            fuser.groups_from[step_id] = len(fuser.groups)
    launches = [
        group.make(group.sources()) if isinstance(group, OpaqueGroup) else outline(group)
        for group in reversed(fuser.groups)
    ]
    del fuser.materialiser  # It refers back, which would leave all this to the cyclic collector.
    return Fused(launches, fuser.temporaries)


class _Fuser(FusionState):
    def __init__(self, updates: Updates, limits: Limits, owned: Set[int]) -> None:
        super().__init__(updates, limits, owned)
        self.materialiser, self.before = Materialiser(self), updates.before
        self.groups_from: dict[int, int] = {}  # The groups from that number on precede this step.
        self.programs: dict[Hashable, FusionGroup] = {}  # The group for all of a program's results.
        self.epilogues: dict[Shape, FusionGroup] = {}  # The latest for work on a `Rowwise` result.
        self.outputs: dict[int, list[Slot]] = defaultdict(list)
        self.choices: list[int] = []
        for step_id in range(len(self.steps)):
            self.choices.append(self.count_choices(step_id))
        for number, step_id in enumerate(updates.graph.outputs):
            if self.steps[step_id].nbytes:
                self.outputs[behind_reshapes(self.steps, step_id)].append(Slot("output", number))

    def place(self, step_id: int) -> None:
        uses: Uses = defaultdict(list)
        for group, index in self.uses.pop(step_id, ()):
            uses[group].append(index)
        slots, step = self.outputs.pop(step_id, []), self.steps[step_id]
        op, need_buffer = step.op, [group for group, indices in uses.items() if BUFFER in indices]
        if isinstance(op, Input):
            self.load(step_id, uses, Slot("input", op.index), slots)
        elif isinstance(op, ScalarArgument | Iota):
            for group in need_buffer:  # Only those who cannot do without get it in memory.
                slots = slots or [self.temporary(step)]
                uses[group].remove(BUFFER)
                group.read(Element(step_id, BUFFER), slots[0])
            self.load(step_id, uses, None, slots)
        elif isinstance(op, Result | BlockResult):
            self.load(step_id, uses, self.materialiser.result(step.operands[0], op.index), slots)
        elif isinstance(op, Control | BlockCall):
            self.materialiser.control(step_id, op)
        elif isinstance(op, Assemble) and self.place_piecewise(step_id, uses, slots):
            pass
        elif isinstance(op, MaterialisedOp):
            slot = slots.pop() if slots else self.temporary(step)
            self.load(step_id, uses, slot, slots)
            self.materialiser.materialise(step_id, op, slot)
        elif isinstance(op, Rowwise):
            self.place_rowwise(step_id, uses, slots)
        elif slots or need_buffer or step_id in self.analysis.stored:
            self.store(step_id, uses, slots)
        elif self.must_be_seen(step_id, uses) and self.inline(step_id, uses, math.inf):
            pass
        elif not (self.inline(step_id, uses, _TABLE_COST) or self.tabulate(step_id, uses)):
            # A contraction repeats its prologue more often than fusion reckons, so it gets no more.
            waste = 0 if any(group.contractions for group in uses) else self.limits.store_cost
            # If anything is stored of a widening cast, its operand takes less room.
            widens = op == Map("cast") and self.steps[step.operands[0]].nbytes < step.nbytes
            widens = widens or (self.feeds_gpu_attention(uses) and self.scales_halves(step_id))
            widens = widens or self.unpacks_weights(step_id, uses)
            if not (
                self.inline(step_id, uses, math.inf if widens else waste)
                or self.rematerialise(step_id, uses, waste)
            ):
                self.store(step_id, uses, slots)

    def place_rowwise(self, step_id: int, uses: Uses, slots: list[Slot]) -> None:
        """Makes its one user its epilogue, or else stores it."""
        step, (group, indices) = self.steps[step_id], next(iter(uses.items()), (None, []))
        is_stored = slots or len(uses) != 1 or BUFFER in indices or step_id in self.analysis.stored
        if group is None or is_stored or not can_be_epilogue(group, step.shape, indices):
            slot = slots.pop() if slots else self.temporary(step)
            self.load(step_id, uses, slot, slots)
            group = self.new_group(step.shape)
            indices = [group.write(slot, step_id).index]
        self.add_uses(group, *add_rowwise(group, step_id, indices))

    def unpacks_weights(self, step_id: int, uses: Uses) -> bool:
        """Whether a step cheaply dequantises a large matrix, for a few products."""
        op, _, _, dtype = step = self.steps[step_id]
        return (
            (isinstance(op, Map) and is_float(dtype) and step.nbytes > _CACHED_BYTES)
            and self.facts[step_id].work <= _TABLE_COST
            and 1 < len(uses) <= _MOST_USES
            and all(group.contractions for group in uses)
            and is_expanded(self.steps, step_id)
        )

    def feeds_gpu_attention(self, uses: Uses) -> bool:
        """Whether every use is in an attention kernel of a GPU."""
        chains = [{op.chain for op in group.contractions.values()} for group in uses]
        return self.limits.gpu is not None and all("consumer" in x for x in chains)

    def scales_halves(self, step_id: int) -> bool:
        """Whether a step is widened halves times one number. Tensor cores need the halves."""
        op, operands, _, _ = self.steps[step_id]
        return op == Map("multiply") and any(
            widened_halves(self.steps, x) is not None
            and math.prod(self.steps[behind_views(self.steps, scale)].shape) == 1
            for x, scale in itertools.permutations(operands)
        )

    def must_be_seen(self, step_id: int, uses: Uses) -> bool:
        """Whether a step is a mask or an index that its users' emitters can skip work by.

        A GPU's attention can do so with cheap work on positions, and on data such as lengths.
        """
        if self.facts[step_id].is_index:
            return True
        if not self.feeds_gpu_attention(uses):
            return False
        pending = [step_id]
        for source in itertools.islice(pending, _MOST_MASK_STEPS):
            op, operands, _, _ = self.steps[source]
            if isinstance(op, Map | View) and self.facts[source].work <= _TABLE_COST:
                pending += operands
        return any(isinstance(self.steps[source].op, Iota) for source in pending)

    def has_pieces(self, step_id: int) -> bool:
        """Whether a step is an assembly that can be read piecewise."""
        op, parts, _, _ = self.steps[step_id]
        if not isinstance(op, Assemble) or step_id in self.in_place or len(parts) > _MOST_PIECES:
            return False
        return all(set(place.steps) <= {1} for place in op.places)

    def count_choices(self, step_id: int) -> int:
        """How many choices among the parts of assemblies an element of a step takes."""
        op, operands, shape, _ = self.steps[step_id]
        if step_id in self.analysis.stored or not shape:
            return 0
        if self.has_pieces(step_id):
            return len(operands) - 1
        inlined = set(operands) if isinstance(op, Map | View) else ()
        return min(sum(self.choices[x] for x in inlined), 2 * _MOST_CHOICES)

    def place_piecewise(self, step_id: int, uses: Uses, slots: list[Slot]) -> bool:
        """Computes an assembly by choosing among its parts at each element, if that pays.

        It does if the users can then do without a buffer, or if an update that cannot be in place
        would otherwise copy a border around cheap elementwise work.
        """
        op, parts, shape, _ = step = self.steps[step_id]
        assert isinstance(op, Assemble)
        if not self.has_pieces(step_id):
            return False
        every = [(group, index) for group, indices in uses.items() for index in indices]
        is_stored = slots or step_id in self.analysis.stored or any(x == BUFFER for _, x in every)
        if not is_stored and len(every) <= _MOST_USES:
            is_plain = all(
                not (group.contractions or group.is_closed or is_flat(index, shape))
                and group.fits_budget(step_id, sum(map(group.copies, uses[group])))
                for group, index in every
            )
            repeats = is_plain and sum(g.evaluations(x) for g, x in every) / math.prod(shape)
            if is_plain and (len(parts) - 1) * (repeats - _ONCE) <= _MOST_CHOICES:
                for group, index in every:
                    self.compute(group, Element(step_id, index))
                return True
        base, last = self.facts[parts[0]], self.facts[parts[-1]]
        is_border = len(parts) == 2 and 2 * self.steps[parts[1]].nbytes >= step.nbytes
        is_cheap = (
            base.work <= _TABLE_COST and last.work <= _PIECE_COST and last.level <= base.level
        )
        if not (is_update(self.steps, step) and is_border and is_cheap):
            return False
        self.store(step_id, uses, slots)
        return True

    def inline(self, step_id: int, uses: Uses, waste: float) -> bool:
        """Computes a step at each use, if that repeats at most `waste` additions an element."""
        if not self.can_inline(step_id, uses, waste):
            return False
        for group, indices in uses.items():
            for index in indices:
                self.compute(group, Element(step_id, index))
        return True

    def rematerialise(self, step_id: int, uses: Uses, store_cost: float) -> bool:
        """Computes an oversized step, or a tiny reduction, at each use.

        The larger it is, the more work may repeat.
        """
        step, facts = self.steps[step_id], self.facts[step_id]
        is_tiny = False
        if isinstance(step.op, Reduction):
            if len(step.op.axes) > 1:
                return False  # Loops over several axes may be coalesced, which changes their order.
            terms = math.prod(self.steps[step.operands[0]].shape[axis] for axis in step.op.axes)
            is_tiny = terms <= TINY and step.nbytes > _CACHED_BYTES
        if not (facts.is_oversized or is_tiny):
            return False
        waste = min(store_cost * step.nbytes / _BYTES_PER_STORE_COST, _MOST_USES * facts.work)
        if math.prod(step.shape) > _VAST_EXPANSION * facts.footprint:
            waste = max(waste, _VAST_REPEATS * facts.work)
        if not self.can_inline(step_id, uses, waste, may_repeat=True):
            return False
        for group, indices in uses.items():
            group.rematerialised.add(step_id)
            for index in indices:
                self.compute(group, Element(step_id, index))
        return True

    def compute(self, group: FusionGroup, element: Element) -> None:
        op = self.steps[element.step_id].op
        if isinstance(op, BlockScan):
            self.add_uses(group, *add_scan(group, element, op))
        else:
            self.add_uses(group, *group.compute(element))

    def can_inline(self, step_id: int, uses: Uses, waste: float, may_repeat: bool = False) -> bool:
        """Whether `inline` can do so. Unless it `may_repeat`, a reduction is computed just once."""
        (op, _, shape, _), facts = self.steps[step_id], self.facts[step_id]
        if isinstance(op, Reshape):
            return True
        every = [(group, index) for group, indices in uses.items() for index in indices]
        if isinstance(op, BlockScan):
            (group, index), *others = every
            is_sole = not others and group.fits_budget(step_id, group.copies(index))
            return is_sole and can_scan(group, op, shape, index)
        if not facts.reads_flat and any(is_flat(index, shape) for _, index in every):
            return False
        if not isinstance(op, Map | ProgramResult | Gather | DigitView | Reduction | Contraction):
            return True
        if not isinstance(op, Map) and self.is_speculative(step_id, uses):
            return False
        if facts.work > _TABLE_COST and any(x.is_closed and not x.takes_costly for x in uses):
            return False
        for group, indices in uses.items():
            if not group.fits_budget(step_id, sum(map(group.copies, indices))):
                return False
        if not all(_admits(group, self.steps[step_id], index) for group, index in every):
            return False
        repeats = sum(group.evaluations(index) for group, index in every) / math.prod(shape)
        is_cheap = len(every) <= _MOST_USES and facts.work * (repeats - _ONCE) <= waste
        # To repeat a stencil would have the padded tensor below it stored, at a higher cost.
        choices = 0 if facts.is_oversized or waste == math.inf else self.choices[step_id]
        if not isinstance(op, Reduction | Contraction):
            return is_cheap and (repeats <= _ONCE or choices * repeats <= _MOST_CHOICES)
        is_once = len(every) == 1 and repeats <= _ONCE and op.chunk is None
        starved = (self.starves(step_id, group, group.scope(index)) for group, index in every)
        return (is_cheap if may_repeat else is_once) and not any(starved)

    def is_speculative(self, step_id: int, uses: Uses) -> bool:
        """Whether a piecewise assembly asks for elements that a step lacks, and then drops them."""
        return any(
            may_overrun(index, self.steps[step_id].shape, group.axes)
            for group, indices in uses.items()
            for index in (indices if group.is_piecewise else ())
        )

    def starves(self, step_id: int, group: FusionGroup, scope: int | None) -> bool:
        """Whether a kernel of its own suits a step better than a loop in `scope` does.

        It does if few threads would do much work, or if the loop would rule out a tiled transpose.
        """
        if not group.loops and self.transposes(group) and scope != group.grid[-1]:
            return True
        size, rows = math.prod(self.steps[step_id].shape), group.parallelism(scope)
        work = size * self.facts[step_id].work / rows
        return rows < min(size, self.limits.rows) and work > self.limits.serial_work

    def transposes(self, group: FusionGroup) -> bool:
        """Whether a large result is computed from memory that is contiguous along another axis."""
        for _, _, (step_id, _) in group.writes:
            step, axis = self.steps[step_id], self.facts[step_id].contiguous_axis
            last = last_long_axis(step.shape) or 0
            if axis is not None and axis != last and step.nbytes > _CACHED_BYTES:
                return min(step.shape[axis], step.shape[last]) >= SHORTEST_TILED_SIDE
        return False

    def tabulate(self, step_id: int, uses: Uses) -> bool:
        """Puts a step in a table of its one user, filled in the innermost loop that suits."""
        op, _, shape, dtype = self.steps[step_id]
        (group, indices), *others = uses.items()
        if others or group.contractions or group.is_closed or not group.fits_budget(step_id, 1):
            return False
        if group.is_specialised or isinstance(op, BlockScan):
            return False
        if self.limits.gpu and group.convolution is not None and group.convolution < step_id:
            return False  # A table would keep the group from becoming that convolution's epilogue.
        if any(is_flat(index, shape) for index in indices) or self.is_speculative(step_id, uses):
            return False
        if isinstance(op, Contraction) or (isinstance(op, Reduction) and op.chunk):
            return False
        loops = path(group.axes, group.scope(indices[0]))
        for depth in range(len(loops), -1, -1):
            scope = loops[depth - 1] if depth else None
            bound = set(loops[:depth])
            free = _free_dimensions(indices, bound)
            size = math.prod(shape[dimension] for dimension in free)
            if size * dtype.itemsize + group.table_bytes > self.limits.table_bytes:
                return False
            # Where a use looks must not depend on the loops that the table is filled within.
            moves = any(axes_in(tuple(index[d] for d in free)) & bound for index in indices)
            dominates = all(scope in path(group.axes, group.scope(index)) for index in indices)
            repeats = group.iterations(scope) * size > _ONCE * math.prod(shape)
            if size > 1 and (scope is None or dominates) and not (moves or repeats):
                if self.starves(step_id, group, scope):
                    return False
                self.compute(group, group.tabulate(step_id, indices, scope, free))
                return True
        return False

    def store(self, step_id: int, uses: Uses, slots: list[Slot]) -> None:
        """Writes a step to the outputs `slots`, or else to a temporary, where its uses read it."""
        step, most = self.steps[step_id], self.limits.buffers // 2
        while len(slots) > most:  # One value is many outputs. Later kernels copy it to the rest.
            copy, (slots, rest) = self.new_group(step.shape), (slots[:-most], slots[-most:])
            for slot in rest:
                copy.write(slot, step_id)
            uses[copy].append(copy.index)
        group = self.group_to_join(step_id, uses, slots) or self.new_group(step.shape, step_id)
        if step_id in self.analysis.epilogue_grids and not (group.is_closed or group.takes_costly):
            self.epilogues[step.shape] = group
        uses.pop(group, None)
        slots = slots or [self.temporary(step)]
        self.load(step_id, uses, slots[0], ())
        for slot in slots:
            group.write(slot, step_id)
        self.compute(group, Element(step_id, group.index))

    def group_to_join(self, step_id: int, uses: Uses, slots: list[Slot]) -> FusionGroup | None:
        """Multi-output fusion: a group that can also write the step, before its other users run."""
        op, operands, shape, _ = self.steps[step_id]
        # What reads the base of an update must not move to that update, or beyond it.
        first = self.groups_from[self.before[step_id]] if step_id in self.before else 0
        earliest = self.groups[-1] if len(self.groups) > first else None
        if isinstance(op, ProgramResult) and op.together:
            key = op.flat, operands, shape
            if (
                earliest is None
                or self.programs.get(key) is not earliest
                or len(earliest.buffers) + len(earliest.writes) >= self.limits.buffers
            ):
                self.programs[key] = self.new_group(shape)
            return self.programs[key]
        if step_id in self.analysis.epilogue_grids:  # Both parts of a result need one epilogue.
            group = self.epilogues.get(shape)
            is_early = group and group.number > max([first - 1, *(user.number for user in uses)])
            is_open = group and is_early and group.is_elementwise() and not group.takes_costly
            if group and is_open and group.fits_budget(step_id, 1, len(slots) or 1):
                return group
        reduces = isinstance(op, Reduction | Contraction)
        if (reduces and step_id in self.analysis.stored) or step_id in self.analysis.isolated:
            return None
        group = max(uses, key=lambda user: user.number, default=None)
        if group is None or uses[group] != [group.index] or group.number < first:
            # These tend to read the same data: outputs, the first stages of split reductions, and
            # the reads that go before an update.
            is_split = isinstance(op, Reduction | Contraction) and op.chunk
            is_sibling = slots or is_split or step_id in self.before
            group = earliest if is_sibling else None
            if group in uses or (group and group.contractions):
                return None
        if group is None or group.shape != shape or group.is_closed:
            return None
        fits = group.fits_budget(step_id, group.copies(group.index), len(slots) or 1)
        return group if fits and _admits(group, self.steps[step_id], group.index) else None


def _admits(group: FusionGroup, step: Step, index: Index) -> bool:
    """Whether an element of `step` keeps a group in the form that a specialised emitter needs.

    That form has no loop but a contraction's, whose rows and columns are the grid's last axes.
    """
    op = step.op
    if isinstance(op, BlockScan):
        return can_scan(group, op, step.shape, index)
    if group.is_specialised and isinstance(op, Reduction | Contraction | ProgramResult):
        return isinstance(op, ProgramResult) and op.divergence.is_plain
    if isinstance(op, Reduction | Assemble) or (
        isinstance(op, ProgramResult) and not op.divergence.is_plain
    ):
        return not group.contractions
    if not isinstance(op, Contraction):
        return True
    if len(group.grid) <= op.has_rows or group.axes[group.grid[-1]].unrolled:
        return False
    if isinstance(op, WindowedContraction):
        is_whole = [x for x in index if x != ZERO] == list(map(Affine.of, group.grid))
        return is_whole and squeezed(group.shape) == squeezed(op.shape) and not group.loops
    row, column = group.grid[-2] if op.has_rows else None, group.grid[-1]
    if [outer.chain for outer in group.contractions.values()] == ["consumer"]:
        (column,) = group.contractions  # A producer's columns are its consumer's inner axis.
        if op.chain != "producer":
            return False
    elif group.loops:
        return False
    moves = [axes_in(part) & {row, column} for part in (index[:-2], index[-2:-1], index[-1:])]
    return moves == [set(), {row} - {None}, {column}]


def _free_dimensions(indices: Sequence[Index], bound: set[int]) -> list[int]:
    """The dimensions in which the uses differ, or which move with an axis outside `bound`."""
    return [
        dimension
        for dimension, positions in enumerate(zip(*indices, strict=True))
        if len(set(positions)) > 1 or not axes_in(positions) <= bound
    ]
