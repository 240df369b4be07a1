"""What the run loop must know of a suspended `@do` body: its handlers, read from its bytecode."""

import dis
from functools import lru_cache
from types import CodeType, GeneratorType
from typing import Any, NamedTuple

from gpudsl.base.scopes import delegate_of
from gpudsl.effects.program import GPU

_PROGRAM_ITERATOR = GPU.__iter__.__code__
_NOT_FINALLY = "POP_TOP", "WITH_EXCEPT_START"  # How a bare `except` and a `with` begin.
# The first of these in a handler is `CHECK_EXC_MATCH` or its like only in an `except` clause.
_DECISIVE = "CHECK_EXC_MATCH", "CHECK_EG_MATCH", "YIELD_VALUE", "RERAISE", "PUSH_EXC_INFO"


class _Handlers(NamedTuple):
    has_any: bool
    finally_yields: frozenset[int]  # The offsets at which it may be suspended in a `finally`.


def has_try(body: Any) -> bool:
    """Whether a generator, or one that it delegates to, has a `try` or a `with` anywhere."""
    while body is not None:
        if type(body) is not GeneratorType or _handlers(body.gi_code).has_any:
            return True
        body = delegate_of(body)
    return False


def suspension(body: Any) -> tuple[CodeType | None, bool]:
    """The code that has just yielded for `body`, and whether that is within a `finally` block."""
    code, is_in_finally = None, False
    while type(body) is GeneratorType and (code := body.gi_code) is not _PROGRAM_ITERATOR:
        if (offsets := _handlers(code).finally_yields) and (frame := body.gi_frame):
            is_in_finally |= frame.f_lasti in offsets
        body = delegate_of(body)
    return code, is_in_finally


@lru_cache(maxsize=1024)
def _handlers(code: CodeType) -> _Handlers:
    """Python compiles a `finally` block once for each way out of its `try`.

    Only the copy for exceptions is marked, by the exception table. The others have its positions.
    """
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    starts = [k for k, x in enumerate(instructions) if x.opname == "PUSH_EXC_INFO"]
    entries = bytecode.exception_entries  # type: ignore[attr-defined]

    def enclosing(offset: int) -> list[int]:
        """The handlers that an exception at `offset` would pass, from the innermost."""
        found = [offset]
        while entry := next((x for x in entries if x.start <= found[-1] < x.end), None):
            if entry.target in found:
                break
            found.append(entry.target)
        return found[1:]

    # All of a handler's code is within the one that restores the exception state after it.
    blocks = {
        instructions[k].offset: target
        for k in starts
        if _is_finally(instructions[k + 1 :])
        for target in enclosing(instructions[k].offset)[:1]
    }

    def is_in_finally(offset: int) -> bool:
        """An exception in the `try` itself reaches that block too, but by way of the handler."""
        passed = enclosing(offset)
        return any(block in passed and handler not in passed for handler, block in blocks.items())

    yields = [x for x in instructions if x.opname == "YIELD_VALUE"]
    places = {x.positions for x in yields if is_in_finally(x.offset)}
    offsets = (x.offset for x in yields if x.positions in places)
    # From Python 3.13 a suspended frame is at the instruction after its yield.
    return _Handlers(bool(starts), frozenset(x + step for x in offsets for step in (0, 2)))


def _is_finally(handler: list[dis.Instruction]) -> bool:
    decisive = next((x.opname for x in handler if x.opname in _DECISIVE), "")
    return handler[0].opname not in _NOT_FINALLY and not decisive.startswith("CHECK")
