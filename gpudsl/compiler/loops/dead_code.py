"""Dead code elimination for loop IR: drops the operations and loads whose results nothing uses."""

from dataclasses import replace

from gpudsl.compiler.loops import ir


def prune(body: ir.Body, used: set[ir.Operand | None]) -> ir.Body:
    """`body` without dead code, given the operands `used` after it, to which it adds its own.

    Registers are set before use, so one backward pass suffices.
    """
    kept = []
    for statement in reversed(body):
        match statement:
            case ir.Let(target) | ir.Load(target) | ir.LoadFragments(target) if target not in used:
                continue
            case ir.Let(operands=operands) | ir.Extern(operands=operands):
                used.update(operands)
            case ir.Load(_, access) | ir.LoadFragments(_, access) | ir.Prefetch(access):
                used.update(_operands(access))
            case ir.Store(access, value) | ir.Atomic(_, access, value):
                used.update((*_operands(access), value))
            case ir.AsyncCopy(to, source, _, valid):
                used.update((*_operands(to), *_operands(source), valid))
            case ir.Assign(_, value):
                used.add(value)
            case ir.For(_, start, stop, step):
                used.update((start, stop, step))
            case ir.Print(items):
                used.update(item for item in items if not isinstance(item, str))
            case ir.If(condition) | ir.Repeat(condition):
                used.add(condition)
        if isinstance(statement, ir.For | ir.If | ir.Repeat):
            statement = replace(statement, body=prune(statement.body, used))
        kept.append(statement)
    return tuple(reversed(kept))


def _operands(access: ir.Access) -> tuple[ir.Operand | None, ...]:
    start = access.memory.start if isinstance(access.memory, ir.Scratch) else None
    address = access.memory.address if isinstance(access.memory, ir.Pointer) else None
    return start, address, access.offset, access.stride, access.count
