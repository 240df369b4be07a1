"""Parses just enough of kernel text to find its kernels, parameters and shared arrays."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpudsl.interpreters.simulator.errors import BuildError

Language = Literal["cuda", "metal"]
_Passing = Literal["pointer", "reference", "value"]

_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)
_KERNEL = {"cuda": re.compile(r"__global__\b"), "metal": re.compile(r"kernel\b(?<!\wkernel)")}
_BOUND = re.compile(r"\b(?:__launch_bounds__|max_total_threads_per_threadgroup)\s*(?=\()")
_NAME = re.compile(r"\b(?!__launch_bounds__|max_total_threads_per_threadgroup)(\w+)\s*(?=\()")
_PARAMETER = re.compile(r"(.+?)\b(\w+)\s*(?:\[\[(.*)\]\])?", re.DOTALL)
_ALIGNMENT = r"(?:(?:alignas|__align__)\s*\(([^()]*)\)\s*)?"
_SHARED = re.compile(
    rf"\s*{_ALIGNMENT}(?:__shared__|threadgroup)\s+{_ALIGNMENT}"
    r"([\w\s]+?)\s+(\w+)\s*((?:\[[^\]]+\]\s*)*);"
)


class Parameter(NamedTuple):
    """A kernel's parameter. `type` has no `*` or `&`, and `attribute` is Metal's `[[...]]`."""

    name: str
    type: str
    passed: _Passing
    attribute: str | None

    @property
    def constant(self) -> bool:
        return not {"const", "constant"}.isdisjoint(self.type.split())


class SharedArray(NamedTuple):
    """A variable in shared memory. `extents` is text such as `[8][4]`, and empty for a scalar."""

    name: str
    type: str
    extents: str
    alignment: str


class Signature(NamedTuple):
    name: str
    parameters: list[Parameter]
    bound: str | None
    body: range


def without_comments(source: str) -> str:
    """The text with comments blanked, so that positions and lines stay as they are."""
    return _COMMENT.sub(lambda m: re.sub(r"[^\n]", " ", m[0]) if m[1] else m[0], source)


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def refuse(text: str, position: int, problem: str) -> BuildError:
    line = line_at(text, position)
    return BuildError(f"line {line}: {problem}\n    {text.split(chr(10))[line - 1].strip()}")


def closing(text: str, opening: int) -> int:
    """The position of the bracket that closes the one at `opening`."""
    depth, brackets = 0, re.compile(r"[()]" if text[opening] == "(" else r"[{}]")
    for bracket in brackets.finditer(text, opening):
        depth += 1 if bracket[0] in "({" else -1
        if depth == 0:
            return bracket.start()
    raise refuse(text, opening, f"this {text[opening]} is never closed")


def split(text: str, separator: str = ",") -> list[str]:
    """The parts between separators that are outside all brackets and strings."""
    parts, depth = [""], 0
    for token in re.findall(r'"[^"]*"|\w+|.', text, re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts] if text.strip() else []


def _statement_start(text: str, position: int) -> int:
    while position and text[position - 1] not in ";{}":
        position -= 1
    return position


def signatures(text: str, language: Language) -> Iterator[Signature]:
    for keyword in _KERNEL[language].finditer(text):
        name = _NAME.search(text, keyword.end())
        end = closing(text, name.end()) if name else len(text)
        brace = text.find("{", end)
        if not name or brace < 0 or text[end + 1 : brace].strip():
            raise refuse(text, keyword.start(), "expected the definition of a kernel")
        parameters = []
        for declaration in split(text[name.end() + 1 : end]):
            if not (parts := _PARAMETER.fullmatch(declaration)) or declaration.count("*") > 1:
                raise refuse(text, name.start(), f"cannot pass the parameter `{declaration}`")
            kind, attribute = parts[1], parts[3] and "".join(parts[3].split())
            element = " ".join(re.split(r"[*&]", kind)[0].split())
            passed: _Passing = "pointer" if "*" in kind else "reference" if "&" in kind else "value"
            parameters.append(Parameter(parts[2], element, passed, attribute))
        bound = None
        if found := _BOUND.search(text, _statement_start(text, keyword.start()), name.start()):
            bound = "".join(split(text[found.end() + 1 : closing(text, found.end())])[:1])
        yield Signature(name[1], parameters, bound, range(brace, closing(text, brace)))


def shared_array(text: str, keyword: int) -> SharedArray | None:
    """What the keyword at this position declares. None if it only qualifies a pointer."""
    if re.compile(r"threadgroup[\w\s<>]*[*&]").match(text, keyword):
        return None
    if not (found := _SHARED.match(text, _statement_start(text, keyword))):
        raise refuse(text, keyword, "expected one shared variable, of a fixed size")
    before, after, kind, name, extents = found.groups()
    kind, extents = " ".join(kind.split()), " ".join(extents.split())
    return SharedArray(name, kind, extents, before or after or f"alignof({kind})")
