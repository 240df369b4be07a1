"""Links the launches of a graph, and of the loop and branch bodies in it, into one execution plan.

Each body is fused alone, and numbers its own inputs, outputs and temporaries. The linker binds a
body's inputs and outputs to the buffers around it, and renumbers all temporaries in one series.
A loop reads its carry from one buffer and writes it to another, and the two are swapped after each
iteration. A carry that fusion updates in place needs no such double buffer.
"""

from collections.abc import Callable, Iterable, Mapping

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.launches import Fused, Launch, Nested, Slot
from gpudsl.compiler.fusion.nest import render
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import CustomCall
from gpudsl.compiler.plan import execution_plan as plan
from gpudsl.compiler.plan.memory import allocate
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Loop


def link(
    graph: Graph,
    fuse: Callable[[Graph, int], Fused],
    schedule: Callable[
        [Kernel | CustomCall], tuple[Kernel | CustomCall, ir.Routine | LibraryRoutine]
    ],
    print_kernel: Callable[[ir.Routine], plan.KernelSource],
    alignment: int,
    *,
    with_loops: bool,
) -> plan.ExecutionPlan:
    """The execution plan for `graph`.

    Args:
        graph: A lowered one.
        fuse: Fuses the graph or a body, given how many of its inputs a loop carries.
        schedule: Gives a fused kernel's simplified form and its routine. Equal kernels should
            share one routine object, which is then printed once.
        print_kernel: The back end's printer.
        alignment: Of each temporary, in bytes.
        with_loops: Whether to fill in `PlannedLaunch.loops`.
    """
    linker = _Linker(fuse)
    order = linker.add(fuse(graph, 0), {})
    scheduled = [schedule(launch.kernel) for launch in linker.launches]
    routines = {id(x): x for _, x in scheduled if isinstance(x, ir.Routine)}
    sources = {key: print_kernel(routine) for key, routine in routines.items()}
    launches = []
    for launch, (kernel, routine) in zip(linker.launches, scheduled, strict=True):
        _, buffers, scalars, steps = launch
        loops = render(kernel) if with_loops else ""
        rest = buffers, scalars, kernel.summary(), routine.emitter, steps, kernel.footprint(), loops
        if isinstance(routine, LibraryRoutine):
            launches.append(plan.PlannedLaunch(routine, *rest))
        else:
            name, grid = sources[id(routine)].name, (routine.tasks, routine.threads)
            launches.append(plan.PlannedLaunch(name, *rest, routine.arguments, *grid))
    pairs = linker.double_buffers
    flags = linker.flags.union(*(pair for pair in pairs.items() if linker.flags & set(pair)))
    return plan.ExecutionPlan(
        tuple({source.name: source for source in sources.values()}.values()),
        tuple(launches),
        order,
        allocate(linker.sizes, linker.uses, pairs, alignment),
        (*pairs, *pairs.values()),
        tuple(sorted(flags)),
        tuple(graph.output_types),
    )


class _Linker:
    """Collects launches and temporaries.

    Attributes:
        sizes: The bytes of each temporary.
        uses: The temporaries used at each program point, in order.
        double_buffers: For a temporary that a loop carries, the one that it is swapped with.
        flags: The temporaries that hold the condition of a loop or a branch.
    """

    def __init__(self, fuse: Callable[[Graph, int], Fused]) -> None:
        self._fuse = fuse
        self.launches: list[Launch] = []
        self.sizes: list[int] = []
        self.uses: list[list[int]] = []
        self.double_buffers: dict[int, int] = {}
        self.flags: set[int] = set()

    def add(self, fused: Fused, bindings: Mapping[Slot, Slot]) -> plan.Order:
        """Adds a graph. `bindings` has the buffers of a body's inputs and outputs."""
        first = len(self.sizes)
        self.sizes += fused.temporaries

        def resolve(slot: Slot) -> Slot:
            is_own = slot.kind == "temporary"
            return slot._replace(number=first + slot.number) if is_own else bindings.get(slot, slot)

        order: list[int | plan.Repeat | plan.Choose] = []
        for item in fused.launches:
            if isinstance(item, Nested):
                inputs = {number: resolve(slot) for number, slot in item.inputs.items()}
                nested = item._replace(inputs=inputs, results=list(map(resolve, item.results)))
                order.append(self._add_control(nested))
            else:
                order.append(len(self.launches))
                self.launches.append(item._replace(buffers=tuple(map(resolve, item.buffers))))
                self._use(self.launches[-1].buffers)
        return tuple(order)

    def _add_control(self, nested: Nested) -> plan.Repeat | plan.Choose:
        op, inputs, results = nested
        flag, carried = inputs[0], len(results) if isinstance(op, Loop) else 0
        fused = [self._fuse(body, carried) for body in op.bodies]
        outputs, pairs = list(results), []
        for number in sorted(set(range(carried)) - fused[0].in_place):
            outputs[number] = Slot("temporary", len(self.sizes))
            self.sizes.append(self.sizes[results[number].number])
            pairs.append((results[number].number, outputs[number].number))
        self.double_buffers.update(pairs)
        if flag.kind == "temporary":
            self.flags.add(flag.number)
        bindings = {Slot("input", number): slot for number, slot in inputs.items()}
        bindings |= {Slot("output", number): slot for number, slot in enumerate(outputs)}
        # A use before the bodies and one after keep these live throughout.
        self._use(bindings.values())
        bodies = [self.add(body, bindings) for body in fused]
        self._use(bindings.values())
        if isinstance(op, Loop):
            return plan.Repeat(flag, op.trips, bodies[0], tuple(pairs))
        return plan.Choose(flag, tuple(bodies))

    def _use(self, slots: Iterable[Slot]) -> None:
        self.uses.append([slot.number for slot in slots if slot.kind == "temporary"])
