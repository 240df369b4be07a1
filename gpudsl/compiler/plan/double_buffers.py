"""Joins the buffers that a loop swaps to the arguments and the outputs of its plan.

    a = x; repeat: (b = f(a); swap a b); y = a

Neither copy is needed. The first pass reads the argument where it is, and each of the two buffers
is allocated as an output is, so that the plan can return the one that the result ends in.
"""

from collections import Counter
from collections.abc import Sequence

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.launches import Blocked, Copy, Launch, Slot
from gpudsl.compiler.plan.buffers import Buffers
from gpudsl.compiler.plan.execution_plan import Item, Order, Repeat, Swap, walk
from gpudsl.compiler.plan.memory import swap_classes
from gpudsl.graph.graph import Graph

_LEAST_BYTES = 64 << 10  # To copy less takes no longer than one more allocation does.


def borrow_arguments(
    order: Order, results: Sequence[Slot], buffers: Buffers
) -> tuple[Order, dict[int, int]]:
    """`order` without its copies of arguments that a loop only reads, and then swaps away.

    It also gives the new temporaries that have the address of an input, with the number of that.
    """
    items: list[Item] = []
    borrowed: dict[int, int] = {}
    copies: dict[Slot, int] = {}  # The launch that copied an argument to each, if unused since.
    uses = Counter([*buffers.used_by(order), *results])
    for item in order:
        used = Counter(buffers.used_by((item,)))
        for carry, number in [(x, copies.pop(x)) for x in used if x in copies]:
            if not isinstance(item, Repeat) or (spare := _spare(item, carry, buffers)) is None:
                continue
            if uses[spare] == used[spare]:  # Else it is a carry too, which the next pass may read.
                stand_in = buffers.allocate(buffers.storage(carry)).number
                borrowed[stand_in] = buffers.launches[number].buffers[0].number
                items[items.index(number)] = Swap(carry.number, stand_in)
                item = item._replace(after_first=(*item.after_first, Swap(spare.number, stand_in)))
        if isinstance(item, int) and _is_large_argument(buffers.launches[item].copy):
            copies[buffers.launches[item].buffers[1]] = item
        items.append(item)
    return tuple(items), borrowed


def _is_large_argument(copy: Copy | None) -> bool:
    return copy is not None and copy.reason == "an argument" and copy.nbytes >= _LEAST_BYTES


def _spare(loop: Repeat, carry: Slot, buffers: Buffers) -> Slot | None:
    """The buffer that each pass ends by swapping with `carry`, if no pass writes that."""
    if loop.flag is not None or not loop.trips:
        return None
    pair = swap_classes(loop.body).get(carry.number, [])
    swaps = [x for x in walk(loop.body) if isinstance(x, Swap) and x.one in pair]
    if len(swaps) != 1 or swaps[0] not in loop.body:
        return None
    spare = Slot("temporary", sum(pair) - carry.number)
    if not {carry, spare}.isdisjoint(buffers.used_by(loop.body[loop.body.index(swaps[0]) + 1 :])):
        return None
    for launch in (buffers.launches[x] for x in walk(loop.body) if isinstance(x, int)):
        kernel = launch.kernel.kernel if isinstance(launch.kernel, Blocked) else launch.kernel
        written = kernel.written() if isinstance(kernel, k.Kernel) else range(len(launch.buffers))
        if any(launch.buffers[buffer] == carry for buffer in written):
            return None
    return spare


def with_outputs(
    order: Order, results: Sequence[Slot], buffers: Buffers, graph: Graph
) -> tuple[Order, dict[int, int]]:
    """Puts the plan's outputs in place of the temporaries `results`, unless they are swapped.

    It gives those that are, with the number of the output, or copies them if they are small.
    """
    swapped, names, copies, returned = swap_classes(order), {}, [], {}
    assert graph.origins is not None or not results
    for number, result in enumerate(results):
        output, (nbytes, dtype) = Slot("output", number), buffers.storage(result)
        if result.number not in swapped:
            names[result] = output
            continue
        if nbytes >= _LEAST_BYTES:
            returned[result.number] = number
            continue
        size = nbytes // dtype.itemsize
        axes, grid, offset = (
            ((Axis(size, None),), (0,), Affine.of(0)) if size > 1 else ((), (), Affine())
        )
        kernel = k.Kernel(
            axes, grid, (k.Value(k.Read(0, offset), (), dtype),), (k.Write(1, offset, 0),)
        )
        steps = tuple(sorted(graph.origins[graph.outputs[number]])) if graph.origins else ()
        copy = Copy(nbytes, "double-buffered", ())
        copies.append(buffers.add(Launch(kernel, (result, output), (), steps, copy)))
    return (*buffers.rename(order, names), *copies), returned
