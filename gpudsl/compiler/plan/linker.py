"""Links the launches of a graph, and of the loop and branch bodies in it, into one execution plan.

It binds their buffers to memory, fuses or skews each loop that it can, has every kernel
emitted and printed, and lays the temporaries out in a workspace.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.launches import Copy, Launch, Slot, Storage
from gpudsl.compiler.fusion.nest import render
from gpudsl.compiler.hardware import Limits, PastLimitError
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.plan import execution_plan as plan
from gpudsl.compiler.plan.buffers import Binder, Buffers, Fuse
from gpudsl.compiler.plan.dead_stores import trim_fills
from gpudsl.compiler.plan.execution_plan import Choose, Item, Order, Repeat, Swap, flag_of, walk
from gpudsl.compiler.plan.loop_fusion import Surroundings, fuse_loop
from gpudsl.compiler.plan.memory import allocate, swap_classes
from gpudsl.compiler.plan.skewing import skew
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Aliases, Graph
from gpudsl.graph.primitives import Input

Emit: TypeAlias = Callable[
    [k.Kernel | CustomKernel], tuple[k.Kernel | CustomKernel, ir.Routine | LibraryRoutine]
]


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
    buffers = Buffers(fuse, inputs)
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
    order = _with_outputs(order, top.outputs, buffers, graph)
    numbers = [item for item in walk(order) if isinstance(item, int)]
    used = [buffers.launches[number] for number in numbers]
    order = _renumbered(order, {old: new for new, old in enumerate(numbers)})

    scheduled = [emit(launch.kernel) for launch in used]
    routines = {id(x): x for _, x in scheduled if isinstance(x, ir.Routine)}
    sources = {key: print_kernel(routine) for key, routine in routines.items()}
    launches = []
    for (_, slots, scalars, steps, copy), (kernel, routine) in zip(used, scheduled, strict=True):
        loops = render(kernel) if with_loops else ""
        rest = (
            slots,
            scalars,
            kernel.summary(),
            routine.emitter,
            steps,
            kernel.footprint(),
            loops,
            copy,
        )
        if isinstance(routine, LibraryRoutine):
            launches.append(plan.PlannedLaunch(routine, *rest))
        else:
            name, grid = sources[id(routine)].name, (routine.tasks, routine.threads)
            launches.append(plan.PlannedLaunch(name, *rest, routine.arguments, *grid))
    classes, sizes = swap_classes(order), [storage.nbytes for storage in buffers.temporaries]
    tested = (flag for item in walk(order) for flag in flag_of(item))
    flags = {x for kind, n in tested if kind == "temporary" for x in classes.get(n, [n])}
    return plan.ExecutionPlan(
        tuple({source.name: source for source in sources.values()}.values()),
        tuple(launches),
        order,
        allocate(sizes, order, [launch.buffers for launch in used], limits.alignment),
        tuple(sorted(classes)),
        tuple(sorted(flags)),
        tuple(graph.output_types),
        aliases=aliases,
    )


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
        elif limits.tile_bytes and (skewed := skew(item, buffers.launches, limits.tile_bytes)):
            blocked = map(buffers.add, skewed[1])
            body = tuple([next(blocked) if isinstance(x, int) else x for x in item.body])
            items.append(item._replace(body=body, wavefront=skewed[0]))
        else:
            items.append(
                item._replace(body=_fuse_loops(item.body, depth + 1, buffers, uses, emit, limits))
            )
    return trim_fills(items, buffers)


def _as_kernel(
    loop: Repeat, depth: int, buffers: Buffers, uses: Counter[Slot], emit: Emit, limits: Limits
) -> Order | None:
    inside = Counter(buffers.used_by((loop,)))
    shared = {slot for slot, count in inside.items() if slot.kind == "input" or uses[slot] > count}
    around = Surroundings(buffers.launches, buffers.storage, depth, shared, buffers.allocate)
    if (fused := fuse_loop(loop, around, limits)) is None:
        return None
    try:
        emit(fused.launch.kernel)
    except PastLimitError:
        return None
    once: Order = (buffers.add(fused.launch), *fused.swaps)
    if fused.chunk is None:
        return once
    return (
        Repeat(loop.flag, loop.trips and ceil_div(loop.trips, fused.chunk), once, is_slow=True),
    )


def _with_outputs(order: Order, results: Sequence[Slot], buffers: Buffers, graph: Graph) -> Order:
    """Puts the plan's outputs in place of the temporaries `results`, or copies those that move."""
    swapped, names, copies = swap_classes(order), {}, []
    assert graph.origins is not None or not results
    for number, result in enumerate(results):
        output, (nbytes, dtype) = Slot("output", number), buffers.storage(result)
        if result.number not in swapped:
            names[result] = output
            continue
        size = nbytes // dtype.itemsize
        axes, grid, offset = (
            ((Axis(size, None),), (0,), Affine.of(0)) if size > 1 else ((), (), Affine())
        )
        kernel = k.Kernel(
            axes, grid, (k.Value(k.Read(0, offset), (), dtype),), (k.Write(1, offset, 0),)
        )
        steps = tuple(sorted(graph.origins[graph.outputs[number]])) if graph.origins else ()
        copies.append(
            buffers.add(
                Launch(kernel, (result, output), (), steps, Copy(nbytes, "double-buffered", ()))
            )
        )
    return (*buffers.rename(order, names), *copies)


def _renumbered(order: Order, numbers: dict[int, int]) -> Order:
    items: list[Item] = []
    for item in order:
        match item:
            case Repeat():
                items.append(item._replace(body=_renumbered(item.body, numbers)))
            case Choose():
                items.append(
                    item._replace(sides=tuple([_renumbered(x, numbers) for x in item.sides]))
                )
            case _:
                items.append(item if isinstance(item, Swap) else numbers[item])
    return tuple(items)
