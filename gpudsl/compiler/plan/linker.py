"""Links the launches of a graph, and of the loop and branch bodies in it, into one execution plan.

It binds their buffers to memory, fuses or skews each loop that it can, has every kernel
emitted and printed, and lays the temporaries out in a workspace.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.launches import Launch, Slot, Storage
from gpudsl.compiler.fusion.nest import render
from gpudsl.compiler.fusion.rereads import reread_bytes
from gpudsl.compiler.hardware import Limits, PastLimitError
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.plan import execution_plan as plan
from gpudsl.compiler.plan.buffers import Binder, Buffers, Fuse
from gpudsl.compiler.plan.dead_stores import trim_fills
from gpudsl.compiler.plan.double_buffers import borrow_arguments, with_outputs
from gpudsl.compiler.plan.execution_plan import Choose, Item, Order, Repeat, flag_of, walk
from gpudsl.compiler.plan.forwarding import forward_stores
from gpudsl.compiler.plan.loop_fusion import Surroundings, fuse_loop
from gpudsl.compiler.plan.memory import allocate, swap_classes
from gpudsl.compiler.plan.skewing import skew
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Aliases, Graph
from gpudsl.graph.primitives import Input

Scheduled: TypeAlias = tuple[k.Kernel | CustomKernel, ir.Routine | LibraryRoutine]
Emit: TypeAlias = Callable[[k.Kernel | CustomKernel], Scheduled]


def link(
    graph: Graph,
    fuse: Fuse,
    emit: Emit,
    print_kernel: Callable[[ir.Routine], plan.KernelSource],
    limits: Limits,
    *,
    with_loops: bool,
    aliases: Aliases = (),
) -> plan.ExecutionPlan:
    """The execution plan for `graph`.

    Args:
        graph: A lowered one.
        fuse: Fuses the graph or a body, given the inputs that it may overwrite.
        emit: Gives a fused kernel's simplified form and its routine. Equal kernels should share one
            routine object, which is then printed once.
        print_kernel: The back end's printer.
        limits: Those of the device.
        with_loops: Whether to fill in `PlannedLaunch.loops`.
        aliases: Inputs that may be updated in place, each with the output that would result.
    """
    inputs = {
        x.op.index: Storage(x.nbytes, x.dtype) for x in graph.steps if isinstance(x.op, Input)
    }
    buffers = Buffers(fuse, partial(forward_stores, fits=partial(_fits, emit, limits)), inputs)
    owned = {n: buffers.allocate(inputs[n]) for n, _ in aliases}
    buffers.resident.update(owned.values())
    bound = {n: Slot("input", n) for n in inputs} | owned
    top = Binder(buffers, graph, bound, set(owned), in_loop=False)
    swapped = swap_classes(top.order)
    kept = tuple(
        (n, out)
        for n, out in aliases
        if top.outputs[out] == owned[n] and owned[n].number not in swapped
    )
    if kept != aliases:
        return link(graph, fuse, emit, print_kernel, limits, with_loops=with_loops, aliases=kept)
    uses = Counter([*buffers.used_by(top.order), *top.outputs])
    order = _fuse_loops(top.order, 0, buffers, uses, emit, limits)
    order, borrowed = borrow_arguments(order, top.outputs, buffers)
    order, returned = with_outputs(order, top.outputs, buffers, graph)
    numbers = [item for item in walk(order) if isinstance(item, int)]
    used = [buffers.launches[number] for number in numbers]
    order = plan.with_launches(order, {old: new for new, old in enumerate(numbers)}.__getitem__)

    kernels = {id(launch.kernel): launch.kernel for launch in used}
    scheduled = {key: emit(kernel) for key, kernel in kernels.items()}
    routines = {id(x): x for _, x in scheduled.values() if isinstance(x, ir.Routine)}
    sources = {key: print_kernel(routine) for key, routine in routines.items()}

    def unbound(
        kernel: k.Kernel | CustomKernel, routine: ir.Routine | LibraryRoutine
    ) -> plan.PlannedLaunch:
        """What all the launches of a kernel have in common."""
        loops, least = render(kernel) if with_loops else "", kernel.footprint()
        moved = least + _reread_bytes(kernel, routine, limits)
        rest = (), (), kernel.summary(), routine.emitter, (), moved, loops, None
        if isinstance(routine, LibraryRoutine):
            return plan.PlannedLaunch(routine, *rest, least_bytes=least)
        name, grid = sources[id(routine)].name, (routine.tasks, routine.threads)
        return plan.PlannedLaunch(name, *rest, routine.arguments, *grid, least)

    distinct = {id(routine): (kernel, routine) for kernel, routine in scheduled.values()}
    common = {key: unbound(*pair) for key, pair in distinct.items()}
    launches = [
        common[id(scheduled[id(kernel)][1])]._replace(
            buffers=slots, scalars=scalars, steps=steps, copy=copy
        )
        for kernel, slots, scalars, steps, copy in used
    ]
    classes, sizes = swap_classes(order), [storage.nbytes for storage in buffers.temporaries]
    tested = (flag for item in walk(order) for flag in flag_of(item))
    flags = {x for kind, n in tested if kind == "temporary" for x in classes.get(n, [n])}
    separate = {x for number in returned for x in classes[number]} - borrowed.keys()
    elsewhere = separate.union(borrowed)
    return plan.ExecutionPlan(
        tuple({source.name: source for source in sources.values()}.values()),
        tuple(launches),
        order,
        allocate(sizes, order, [launch.buffers for launch in used], limits.alignment, elsewhere),
        tuple(sorted(classes)),
        tuple(sorted(flags)),
        tuple(graph.output_types),
        aliases=aliases,
        borrowed=tuple(borrowed.items()),
        returned=tuple(returned.items()),
        spares=tuple(sorted(separate - returned.keys())),
    )


def _reread_bytes(
    kernel: k.Kernel | CustomKernel, routine: ir.Routine | LibraryRoutine, limits: Limits
) -> int:
    """What a launch moves beyond its footprint. A CPU runs a general kernel as its nest reads."""
    if limits.tile_bytes and isinstance(kernel, k.Kernel) and routine.emitter == "general":
        return reread_bytes(kernel, limits.tile_bytes)
    return routine.reread_bytes if isinstance(routine, ir.Routine) else 0


def _fuse_loops(
    order: Order, depth: int, buffers: Buffers, uses: Counter[Slot], emit: Emit, limits: Limits
) -> Order:
    """`order` with the outermost loops that can be kernels made into those, and others skewed."""
    items: list[Item] = []
    for item in order:
        if isinstance(item, Choose):
            sides = [_fuse_loops(side, depth, buffers, uses, emit, limits) for side in item.sides]
            items.append(item._replace(sides=tuple(sides)))
        elif not isinstance(item, Repeat):
            items.append(item)
        elif fused := _as_kernel(item, depth, buffers, uses, emit, limits):
            items += fused
        else:
            body = _fuse_loops(item.body, depth + 1, buffers, uses, emit, limits)
            items.append(_skewed(item._replace(body=body), buffers, limits))
    fits = partial(_fits, emit, limits)
    return trim_fills(forward_stores(items, buffers, uses, fits, in_loop=depth > 0), buffers, depth)


def _skewed(loop: Repeat, buffers: Buffers, limits: Limits) -> Repeat:
    if not limits.tile_bytes or not (skewed := skew(loop, buffers.launches, limits.tile_bytes)):
        return loop
    blocked = map(buffers.add, skewed[1])
    body = tuple([next(blocked) if isinstance(x, int) else x for x in loop.body])
    return loop._replace(body=body, wavefront=skewed[0])


def _fits(emit: Emit, limits: Limits, launch: Launch) -> bool:
    """Whether the device can run a launch that was made of others."""
    kernel = launch.kernel
    if isinstance(kernel, k.Kernel) and (
        len(launch.buffers) > limits.buffers or len(kernel.values) > limits.operations
    ):
        return False
    try:
        emit(kernel)
    except PastLimitError:
        return False
    return True


def _as_kernel(
    loop: Repeat, depth: int, buffers: Buffers, uses: Counter[Slot], emit: Emit, limits: Limits
) -> Order | None:
    inside = Counter(buffers.used_by((loop,)))
    shared = {slot for slot, count in inside.items() if slot.kind == "input" or uses[slot] > count}
    around = Surroundings(buffers.launches, buffers.storage, depth, shared, buffers.allocate)
    if (fused := fuse_loop(loop, around, limits)) is None or not _fits(emit, limits, fused.launch):
        return None
    once: Order = (buffers.add(fused.launch), *fused.swaps)
    if fused.chunk is None:
        return once
    return (
        Repeat(loop.flag, loop.trips and ceil_div(loop.trips, fused.chunk), once, is_slow=True),
    )
