"""Writes the C++ translation unit that includes a kernel's text, unchanged.

No fixed macro can express `__shared__`, `threadgroup` or `asm`, so each use of one gets its own
expansion, defined before the text. After the text come, for each kernel, an entry point that takes
an array of addresses, and a table of sizes.
"""

import re
from typing import NamedTuple

from gpudsl.interpreters.simulator import ptx
from gpudsl.interpreters.simulator.errors import BuildError
from gpudsl.interpreters.simulator.text import (
    Language,
    Parameter,
    SharedArray,
    Signature,
    refuse,
    shared_array,
    signatures,
    without_comments,
)

TEXT_FILE = "kernel.txt"

_KEYWORDS = {
    "cuda": re.compile(r"\b(?:__shared__|asm|__asm__)\b"),
    "metal": re.compile(r"\bthreadgroup\b"),
}
_NOT_METAL = re.compile(r"\b(?:double|long\s+long|asm|goto)\b")
_POSITIONS = {
    "thread_position_in_threadgroup": "sim_thread()",
    "thread_index_in_threadgroup": "sim_thread()",
    "threadgroup_position_in_grid": "sim_block()",
    "thread_position_in_grid": "sim_block() * sim_threads() + sim_thread()",
    "threads_per_threadgroup": "sim_threads()",
    "threadgroups_per_grid": "sim_blocks()",
    "threads_per_grid": "sim_blocks() * sim_threads()",
    "thread_index_in_simdgroup": "sim_thread() % 32",
    "simdgroup_index_in_threadgroup": "sim_thread() / 32",
}


class Interface(NamedTuple):
    """A kernel's arguments, in the order of a launch, and then its shared arrays.

    Its table has its launch bound or 0, each argument's element size, and each shared array's
    size, element size and alignment.
    """

    name: str
    arguments: list[Parameter]
    shared: list[SharedArray]


def _arguments(kernel: Signature, language: Language) -> list[Parameter]:
    if language == "cuda":
        if any(parameter.passed == "reference" for parameter in kernel.parameters):
            raise BuildError(f"{kernel.name}: a kernel cannot take a reference")
        return kernel.parameters
    buffers = [x for x in kernel.parameters if x.attribute not in _POSITIONS]
    by_index = {x.attribute: x for x in buffers if x.passed != "value"}
    try:
        return [by_index[f"buffer({i})"] for i in range(len(buffers))]
    except KeyError:
        raise BuildError(
            f"{kernel.name}: each parameter must be a buffer, numbered from 0 with no gap or"
            f" repeat, or one of {', '.join(_POSITIONS)}"
        ) from None


def _declaration(array: SharedArray, index: int) -> str:
    # The text's own declaration follows, and `if` confines it to a scope that nothing else is in.
    # An array becomes a pointer, so that it is the runtime that reports an overrun, by name.
    binding = "auto* const" if array.extents else "auto&"
    value = f"*({array.type} (*){array.extents})sim_address({index})"
    return f"{binding} {array.name} = {value}; if constexpr (false)"


def _entry(kernel: Signature, interface: Interface) -> str:
    values = []
    for parameter in kernel.parameters:
        if parameter.attribute in _POSITIONS:
            values.append(_POSITIONS[parameter.attribute])
        else:
            address = f"({parameter.type}*)sim_addresses[{interface.arguments.index(parameter)}]"
            values.append(address if parameter.passed == "pointer" else f"*{address}")
    table = [kernel.bound or "0", *(f"sizeof({x.type})" for x in interface.arguments)]
    for _, kind, extents, alignment in interface.shared:
        table += [f"sizeof({kind}{extents})", f"sizeof({kind})", alignment]
    return (
        f'SIM_EXPORT __attribute__((no_sanitize("thread")))\n'
        f"void sim_entry_{kernel.name}(void** sim_addresses) {{"
        f" {kernel.name}({', '.join(values)}); }}\n"
        f"SIM_EXPORT const size_t sim_table_{kernel.name}[] = {{{', '.join(table)}}};"
    )


def surround(source: str, language: Language) -> tuple[str, list[Interface]]:
    """The translation unit that includes `source` from `TEXT_FILE`, and its kernels."""
    text = without_comments(source)
    if language == "metal" and (found := _NOT_METAL.search(text)):
        raise refuse(text, found.start(), f"Metal has no `{found[0]}`")
    kernels = [
        (kernel, Interface(kernel.name, _arguments(kernel, language), []))
        for kernel in signatures(text, language)
    ]

    def expand(keyword: re.Match[str]) -> str:
        position = keyword.start()
        if "asm" in keyword[0]:
            return ptx.statement(text, position)
        if not (array := shared_array(text, position)):
            return ""
        for kernel, (_, arguments, shared) in kernels:
            if position in kernel.body:
                sized = re.compile(rf"\bsizeof[\s(]*{array.name}\b(?!\s*\[)")
                if array.extents and (use := sized.search(text, position, kernel.body.stop)):
                    raise refuse(text, use.start(), "cannot take the size of a shared array")
                shared.append(array)
                return _declaration(array, len(arguments) + len(shared) - 1)
        raise refuse(text, position, "shared memory must be declared in a kernel")

    expansions = [expand(keyword) for keyword in _KEYWORDS[language].finditer(text)]
    lines = [
        f'#include "{language}.h"',
        *(f"#define SIM_KEYWORD_{i} {code}" for i, code in enumerate(expansions)),
        f'#include "{TEXT_FILE}"',
        f'static_assert(__COUNTER__ == {len(expansions)}, "a macro hides asm or shared memory");',
        '#define SIM_EXPORT extern "C" __attribute__((visibility("default")))',
        *(_entry(*pair) for pair in kernels),
    ]
    return "\n".join(lines) + "\n", [interface for _, interface in kernels]
