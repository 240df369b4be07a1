"""Finds a function's AST, and verifies that it is the source of the function's bytecode.

The file may have been edited since it was imported, and lambdas may share a line. So the file is
compiled again, and its code objects are compared with the function's.
"""

from __future__ import annotations

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple, TypeAlias

from gpudsl.base.cache import Cache
from gpudsl.base.errors import InvalidArgument
from gpudsl.kernels.decorators import KERNEL
from gpudsl.kernels.values import Static

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# Opcodes that vary with the surrounding statements and the function's length, so are not compared.
_IGNORED_OPCODES = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class Source(NamedTuple):
    """A function's AST, with the lines of its file."""

    code: CodeType
    tree: Definition
    lines: list[str]

    def where(self, node: ast.expr | ast.stmt) -> str:
        """`file:line`."""
        return f"{self.code.co_filename}:{node.lineno}"

    def error(self, node: ast.expr | ast.stmt, what: str, advice: str) -> InvalidArgument:
        """A translation error that quotes the source line and underlines `node`."""
        line = self.lines[node.lineno - 1].rstrip().encode()  # Columns count bytes.
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, marked = line[: node.col_offset].decode().lstrip(), line[node.col_offset : end]
        carets = " " * len(before) + "^" * len(marked.decode())
        return InvalidArgument(
            f"{self.where(node)}: in {self.code.co_name}: {what}\n"
            f"    {line.decode().lstrip()}\n    {carets}\n{advice}",
            where=self.where(node),
        )


class _File(NamedTuple):
    definitions: list[Definition]
    codes: list[CodeType]


_SOURCES: Cache[Source] = Cache(4096)
_FILES: Cache[_File] = Cache(16)


def source_of(function: FunctionType) -> Source:
    """The source of `function`, cached by code object."""
    return _SOURCES.get(Static(function.__code__), lambda: _parsed(function))


def _parsed(function: FunctionType) -> Source:
    code = function.__code__
    if code.co_filename == "<dynamic-code>":
        code = code.replace(co_filename=vars(function).get(KERNEL, code.co_filename))
    path, where = code.co_filename, f"{code.co_filename}:{code.co_firstlineno}"
    for _ in range(2):  # The lines that are cached may be older than a reloaded module.
        lines = linecache.getlines(path, function.__globals__)
        if tree := _definition(code, "".join(lines)):
            return Source(code, tree, lines)
        linecache.checkcache(path)
    if not lines:
        raise InvalidArgument(
            f"the source of {code.co_name} cannot be had from {path}: define a kernel in a file "
            "or a notebook cell, not with exec or at the plain Python prompt",
            where=where,
        )
    raise InvalidArgument(
        f"the source of {code.co_name} in {path} has changed since it was imported: "
        "reload the module, or restart Python",
        where=where,
    )


def _definition(code: CodeType, text: str) -> Definition | None:
    flags = code.co_flags & annotations.compiler_flag  # `from __future__ import annotations`
    file = _FILES.get((text, flags), lambda: _compiled(text, flags))
    trees = [x for x in file.definitions if _start(x) == (code.co_name, code.co_firstlineno)]
    candidates = [
        other
        for other in file.codes
        if (other.co_name, other.co_firstlineno) == (code.co_name, code.co_firstlineno)
        and trees
        and _agree(code, other, trees[0])
    ]
    if not candidates:
        return None
    if len(trees) == 1:
        return trees[0]
    candidate = max(
        candidates, key=lambda other: list(other.co_positions()) == list(code.co_positions())
    )
    best = max(trees, key=lambda tree: (_instructions_within(candidate, tree), tree.col_offset))
    if not _instructions_within(candidate, best):
        raise InvalidArgument(
            "several lambdas share this line, and Python is running without column positions: "
            "give each a line of its own",
            where=f"{code.co_filename}:{code.co_firstlineno}",
        )
    return best


def _compiled(text: str, flags: int) -> _File:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):  # Importing the file has shown them.
            tree = ast.parse(text)
            code = compile(tree, "<kernel>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return _File([], [])
    return _File(
        [x for x in ast.walk(tree) if isinstance(x, Definition)], list(_nested_codes(code))
    )


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_codes(constant)


def _start(tree: Definition) -> tuple[str, int]:
    if isinstance(tree, ast.Lambda):
        return "<lambda>", tree.lineno
    return tree.name, min(node.lineno for node in (tree, *tree.decorator_list))


def _instructions_within(code: CodeType, tree: Definition) -> int:
    """How many instructions lie within the body of a lambda."""
    body = tree.body if isinstance(tree, ast.Lambda) else tree
    first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = (span for span in code.co_positions() if None not in span)
    return sum(first <= (a, left) and (b, right) <= last for a, b, left, right in spans)


def _agree(code: CodeType, candidate: CodeType, tree: Definition) -> bool:
    """Whether `code` and `candidate` are compiled from the same source."""
    if _parameters(code) != _parameters(candidate):
        return False
    if not any(name.startswith("@py") for name in (*code.co_varnames, *code.co_names)):
        return _instructions(code) == _instructions(candidate)
    # pytest rewrites the asserts of a test module, and the jumps around them.
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    skipped = {None, *(k for x in asserts for k in range(x.lineno, (x.end_lineno or 0) + 1))}
    return _operands_by_line(code, skipped) == _operands_by_line(candidate, skipped)


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _argument(instruction: dis.Instruction) -> object:
    value = instruction.argval
    if isinstance(value, CodeType):
        return value.co_name
    return value if isinstance(value, frozenset) or type(value) is int else repr(value)


def _instructions(code: CodeType) -> list[tuple[str, object]]:
    kept: list[dis.Instruction] = []
    places = {}
    for instruction in dis.get_instructions(code):
        places[instruction.offset] = len(kept)
        kept += [instruction] * (instruction.opname not in _IGNORED_OPCODES)
    return [
        (
            x.opname.replace("METHOD", "ATTR"),
            places[x.argval] if x.opcode in _JUMPS else _argument(x),
        )
        for x in kept
    ]


def _operands_by_line(code: CodeType, skipped: set[int | None]) -> set[tuple[int | None, object]]:
    """The constants, outer names and operators of each line."""
    wanted = {*dis.hasconst, *dis.hasname, *dis.hascompare, dis.opmap["BINARY_OP"]}
    return {
        (op.positions.lineno, _argument(op))
        for op in dis.get_instructions(code)
        if op.opcode in wanted and op.positions and op.positions.lineno not in skipped
    }
