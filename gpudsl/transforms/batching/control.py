"""Batches loops, branches and regions.

Where lanes disagree on a condition, each body runs for all of them under a mask, and a lane that
is off keeps its old values. It can neither fail nor keep a loop going.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Loop, Reshape, Run, Scatter
from gpudsl.tensor import reductions
from gpudsl.tensor.tensor import Tensor
from gpudsl.transforms.batching.faults import Fault
from gpudsl.transforms.batching.lanes import Lanes, Value, any_lane, both, leading
from gpudsl.transforms.control import branch, passes_of, repeat
from gpudsl.transforms.dependence import dependence, mask_of, of_step
from gpudsl.transforms.ops.markers import Backward, Checkpoint, CustomVJP, zeros_like
from gpudsl.transforms.replay import Body, Visit, closure, placeholder

# A counted loop that is longer than this also stops once no lane is left below a failed one.
_MOST_UNCHECKED_TRIPS = 1 << 20


def _batched_results(visit: Visit, operands: Sequence[Value]) -> list[bool]:
    results = of_step(visit.body.graph.steps[visit.position], differential=False).outputs
    batched = mask_of(x.is_batched for x in operands)
    return [bool(mask & batched) for mask in results]


def _nodes(lanes: Lanes, values: Sequence[Value], batched: Sequence[bool]) -> list[Node]:
    return [lanes.spread(x) if flag else x.node for x, flag in zip(values, batched, strict=True)]


def _fault_for(lanes: Lanes, *bodies: Body) -> list[Node]:
    """The scalars to pass through these bodies: the fault, if they may change it."""
    may_fail = any(dependence(x.graph, differential=False).failure is not None for x in bodies)
    return list(lanes.fault) if lanes.fault and may_fail else []


def _inside(
    lanes: Lanes,
    body: Body,
    inputs: Sequence[Value],
    batched: Sequence[bool],
    fault: Sequence[Node],
) -> list[Node]:
    """The outputs of a body, and then the fault after it, if it starts with a `fault`."""
    inner = replace(lanes, fault=Fault(*fault) if fault else lanes.fault)
    outputs = _nodes(inner, inner.replay(body, inputs), batched)
    return [*outputs, *(inner.fault or ())[: len(fault)]]


def _outside(lanes: Lanes, results: Sequence[Node], batched: Sequence[bool]) -> list[Value]:
    """The values among the `results` of `_inside`. Any fault after them becomes the current one."""
    if fault := results[len(batched) :]:
        lanes.fault = Fault(*fault)
    return list(map(Value, results, batched))


def branch_rule(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """A branch if the lanes agree, and otherwise both bodies and a choice."""
    (flag, is_batched), bodies, batched = (
        operands[0],
        visit.bodies,
        _batched_results(visit, operands),
    )
    if not is_batched:
        sides = (
            partial(_inside, lanes, x, operands, batched, _fault_for(lanes, *bodies))
            for x in bodies
        )
        return _outside(lanes, branch(flag, *sides), batched)
    taken = []
    for body, holds in zip(bodies, (flag, apply("bitwise_invert", flag)), strict=True):
        inner, fault = replace(lanes, mask=both(lanes.mask, holds)), _fault_for(lanes, body)
        side: Callable[[], list[Node]] = partial(_inside, inner, body, operands, batched, fault)
        if body.graph.op_types.isdisjoint((Loop, Run)):
            results = side()
        else:  # A loop that is the same for all lanes must not start if none is on.
            zeros = [
                node.full(0, (lanes.size, *shape), dtype)
                for shape, dtype in body.graph.output_types
            ]
            results = branch(any_lane(inner.live()), side, partial(list, [*zeros, *fault]))
        taken.append([x.node for x in _outside(lanes, results, batched)])
    return [Value(_chosen(lanes, flag, *pair), True) for pair in zip(*taken, strict=True)]


def _chosen(lanes: Lanes, mask: Node, new: Node, old: Node) -> Node:
    """`new` in the lanes of `mask`, and `old` in the others. An update stays one, of fewer rows."""
    if new is old:
        return old
    update = _behind_reshape(new)
    if isinstance(update.op, Scatter) and update in lanes.scatters:
        base, positions, values = update.operands
        if _behind_reshape(base) is _behind_reshape(old):
            rows = node.reshape(positions, (lanes.size, positions.shape[0] // lanes.size))
            rows = node.reshape(apply("where", leading(mask, 1), rows, -1), positions.shape)
            return node.reshape(node.scatter(update.op.combine, base, rows, values), new.shape)
    return apply("where", leading(mask, len(new.shape) - 1), new, old)


def _behind_reshape(x: Node) -> Node:
    return x.operands[0] if isinstance(x.op, Reshape) else x


def loop_rule(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """One loop, which goes on while any lane does."""
    if lanes.fault and (visit.op.trips or 0) > _MOST_UNCHECKED_TRIPS:
        visit = visit._replace(op=Loop(visit.op.body))
    like = [placeholder(x) if x.is_batched else x.node for x in operands]
    trips, body, skipped = passes_of(visit, like)
    batched = _batched_results(visit, operands)[len(skipped) :]
    given, count = operands[len(skipped) :], len(batched)
    first = [*_nodes(lanes, given[:count], batched), *_fault_for(lanes, body)]

    def step(within: Lanes, number: Node, carry: Sequence[Node]) -> list[Node]:
        inputs = [Value(number), *map(Value, carry, batched), *given[count:]]
        return _inside(within, body, inputs, batched, carry[count:])

    def flagged(carry: list[Node]) -> list[Node]:
        """`carry` after whether another pass follows. Its own flag is off in dead lanes."""
        live = replace(lanes, fault=Fault(*carry[count:]) if carry[count:] else lanes.fault).live()
        if not batched[0]:
            return [
                carry[0] if live is None else apply("bitwise_and", carry[0], any_lane(live)),
                *carry,
            ]
        return [any_lane(going := both(live, carry[0])), going, *carry[1:]]

    def masked_step(number: Node, flagged_carry: list[Node]) -> list[Node]:
        carry = flagged_carry[1:]
        if not batched[0]:
            return flagged(step(lanes, number, carry))
        new = step(replace(lanes, mask=carry[0]), number, carry)
        return flagged([*map(partial(_chosen, lanes, carry[0]), new[:count], carry), *new[count:]])

    if trips is None:
        last = repeat(None, masked_step, flagged(first))[1:]
    else:
        last = repeat(trips, partial(step, lanes), first)
    return [*map(Value, skipped), *_outside(lanes, last, batched)]


def checkpoint_rule(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """A checkpoint of the batched body."""
    (body,), batched = visit.bodies, _batched_results(visit, operands)
    inside = closure(partial(_inside, lanes, body, operands, batched, _fault_for(lanes, body)), ())
    return _outside(lanes, inside.as_region(Checkpoint), batched)


def custom_rule(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """The batched body, with the batched rule. The lanes that are on become one more operand."""
    (body,), batched = visit.bodies, _batched_results(visit, operands)
    flags, fault = [x.is_batched for x in operands], _fault_for(lanes, body)
    nodes = [*(x.node for x in operands), *filter(None, [lanes.mask])]

    def forward(*inputs: Node) -> list[Node]:
        within = replace(lanes, mask=inputs[-1] if lanes.mask else None)
        return _inside(within, body, list(map(Value, inputs, flags)), batched, fault)

    backward = visit.op.backward
    if any(flags):
        backward = partial(_batched_backward, backward, replace(lanes), flags, len(batched))
    elif fault or lanes.mask:
        backward = partial(_with_own_operands, backward, len(flags), len(batched))
    op = partial(CustomVJP, backward=backward, arguments=visit.op.arguments)
    return _outside(lanes, closure(forward, nodes).as_region(op, *nodes), batched)


def _with_own_operands(
    backward: Backward,
    inputs: int,
    outputs: int,
    xs: Sequence[Node],
    ys: Sequence[Node],
    cotangents: Sequence[Node],
) -> list[Node]:
    return backward(xs[:inputs], ys[:outputs], cotangents[:outputs])


def _batched_backward(
    backward: Backward,
    lanes: Lanes,
    flags: Sequence[bool],
    outputs: int,
    xs: Sequence[Node],
    ys: Sequence[Node],
    cotangents: Sequence[Node],
) -> list[Node]:
    """An argument that all lanes share gets the sum of their cotangents."""
    count, lanes = len(flags), replace(lanes, mask=xs[len(flags)] if lanes.mask else None)
    values = [
        *map(Value, xs, flags),
        *(Value(x, True) for x in (*ys[:outputs], *cotangents[:outputs])),
    ]
    body, captured = closure(
        lambda *xs: backward(xs[:count], xs[count:][:outputs], xs[count + outputs :]), values
    )
    results = []
    for result, is_batched in zip(
        lanes.call(body, [*values, *map(Value, captured)]), flags, strict=False
    ):
        each = lanes.spread(result)
        if lanes.mask is not None:
            each = apply("where", leading(lanes.mask, len(result.shape)), each, zeros_like(each))
        results.append(each if is_batched else reductions.sum(Tensor(each), 0, each.dtype)._node)
    return results
