"""Batches a scalar program: the lanes are just more elements, but each may have its own tables.

Where needed, each function of the program also gets the lane as a last argument, and two more
results that tell of a failure in place of causing one. A new entry skips the lanes that are off.
"""

from collections.abc import Sequence
from functools import lru_cache

from gpudsl.base.dtypes import BOOL, I64
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.node import Node, apply
from gpudsl.transforms.batching.faults import site_of
from gpudsl.transforms.batching.lanes import Lanes, Value, any_lane, both, leading
from gpudsl.transforms.replay import Visit
from gpudsl.transforms.scalar_code import Writer, edited

_ZERO = s.Literal.of(0, I64)


def kernel_rule(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """The results of a `Run` in all lanes."""
    program: s.Program = visit.op.program
    count, is_batched = len(program.functions[0].parameters), any(x.is_batched for x in operands)
    shape = (lanes.size, *visit.shape) if is_batched else visit.shape
    arguments = [lanes.aligned(x, visit.shape) if is_batched else x.node for x in operands[:count]]
    ranks = tuple(len(x.shape) if x.is_batched else None for x in operands[count:])
    has_effects = any(isinstance(x, s.Extern | s.Print) for x in program.statements())
    live = lanes.live() if program.may_go_on or program.reasons or has_effects else None
    reasons = _failures(program) if lanes.fault else ()
    if live is not None or any(rank is not None for rank in ranks):
        program = _in_lanes(program, ranks, reasons)
        is_on = leading(live, len(visit.shape)) if live and is_batched else any_lane(live)
        lane = (
            leading(node.iota(lanes.size), len(visit.shape))
            if is_batched
            else node.constant(_ZERO.value)
        )
        arguments += [lane, is_on]
    results = node.run(program, shape, arguments, [x.node for x in operands[count:]])
    if reasons:
        *results, codes, indices = results
        if 0 not in shape:
            _record(
                lanes,
                reasons,
                [x.shape for x in operands[count:]],
                Value(codes, is_batched),
                indices,
            )
    return [Value(x, is_batched) for x in results]


def _failures(program: s.Program) -> tuple[s.Reason, ...]:
    return tuple(dict.fromkeys(x.reason for x in program.statements() if isinstance(x, s.Fail)))


def _record(
    lanes: Lanes,
    reasons: Sequence[s.Reason],
    tables: Sequence[tuple[int, ...]],
    codes: Value,
    indices: Node,
) -> None:
    """Records the first failure among the elements. A code is 0, or numbers a reason from 1."""
    assert lanes.fault is not None
    first = len(lanes.sites)
    for code, reason in enumerate(reasons, 1):
        site, inner_lanes = site_of(reason, reason.bounds_among(tables))
        lanes.sites.append(site)
        if inner_lanes > 1:
            value = apply("floor_divide", indices, inner_lanes)
            indices = apply("where", apply("equal", codes.node, code), value, indices)
    failed = both(lanes.live(), apply("less", 0, lanes.spread(codes)))
    lanes.fault = lanes.fault.recording(failed, apply("add", codes.node, first - 1), indices)


@lru_cache(maxsize=256)
def _in_lanes(
    program: s.Program, ranks: tuple[int | None, ...], reasons: tuple[s.Reason, ...]
) -> s.Program:
    """`program` with two more arguments: the lane, and whether it is on.

    `ranks` has that of one lane's table, for each that is batched. Failures for `reasons` are
    returned, as a code and an index.
    """
    writer, more = Writer(program.functions), (I64, I64) if reasons else ()
    lane, is_on = writer.fresh(I64), writer.fresh(BOOL)

    def length(table: s.Table, axis: int) -> s.Variable:
        writer.statements.append(s.Length(target := writer.fresh(I64), table, axis))
        return target

    def function(old: s.Function) -> s.Function:
        zeros = tuple(s.Literal.of(0, dtype) for dtype in old.results)

        def edit(statement: s.Statement) -> s.Body:
            match statement:
                case s.Length(target, table, axis) if ranks[table.number] is not None:
                    return (s.Length(target, table, axis + 1),)
                case s.Load(target, s.Table(number) as table, position) if (
                    ranks[number] is not None
                ):
                    start = lane
                    for axis in range(ranks[number] or 0):
                        start = writer.let("multiply", I64, start, length(table, axis + 1))
                    load = s.Load(target, table, writer.let("add", I64, start, position))
                    return (*writer.take(), load)
                case s.Invoke(targets, callee, operands, reason):
                    fault = tuple(map(writer.fresh, more))
                    writer.statements.append(
                        s.Invoke((*targets, *fault), callee + 1, (*operands, lane), reason)
                    )
                    if fault:
                        has_failed = writer.let("less", BOOL, _ZERO, fault[0])
                        writer.statements.append(s.If(has_failed, (s.Return((*zeros, *fault)),)))
                    return writer.take()
                case s.TailCall(callee, operands):
                    return (s.TailCall(callee + 1, (*operands, lane)),)
                case s.Return(values):
                    return (s.Return((*values, *(_ZERO for _ in more))),)
                case s.Fail(reason, index) if reasons:
                    return (
                        s.Return(
                            (*zeros, s.Literal.of(reasons.index(reason) + 1, I64), index or _ZERO)
                        ),
                    )
            return (statement,)

        return s.Function(
            old.name, (*old.parameters, lane), (*old.results, *more), edited(old.body, edit)
        )

    functions = list(map(function, program.functions))
    name, parameters, results, _ = functions[0]
    skipped = s.Return(tuple(s.Literal.of(0, dtype) for dtype in results))
    body = s.If(is_on, (s.TailCall(1, parameters),)), skipped
    return s.Program(
        (s.Function(f"vmap of {name}", (*parameters, is_on), results, body), *functions)
    )
