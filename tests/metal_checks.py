"""Finds, with no Mac, what Apple's compiler or a device would refuse in Metal text.

Clang checks types and address spaces, by reading the text as C++ for OpenCL with no generic address
space. It passes over Metal's attributes, so those and the names are checked here.
"""

import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from gpudsl.interpreters.simulator import BuildError
from gpudsl.interpreters.simulator.text import line_at, shared_array, signatures, without_comments
from tests.tools import require

MOST_BUFFERS = 31
MOST_THREADGROUP_BYTES = 32 << 10
MOST_CONSTANT_BYTES = 4 << 10
MOST_THREADS = 1024

# Called directly, the front end reads all its files in one process.
_FRONT_END = """-cc1 -triple spir64 -x clcpp -cl-std=clc++2021 -fsyntax-only -ferror-limit 5
    -cl-ext=-all,+cl_khr_fp16 -Wno-unknown-attributes -Werror=return-type
"""
_POSITIONS = r"""thread_(position_in_(threadgroup|grid)|index_in_(threadgroup|simdgroup))
    |threadgroup_position_in_grid|threads_per_(threadgroup|grid)|threadgroups_per_grid
    |simdgroup_index_in_threadgroup"""
_SCALARS = "bool|u?char|u?short|u?int|u?long|half|bfloat|float"
_FORBIDDEN = re.compile(
    rf"""\b(double\d*|long\s+long|(0x[\da-f]+|\d+)u?(ll|LL)u?|\w*ULL|goto|new|delete|throw|try|virtual
    |register|asm|vertex|fragment|ray_data|object_data|threadgroup_imageblock|main
    |u?llong\d*|quad\d*|complex|imaginary|({_SCALARS})(8|16)|__(?!restrict\b)\w+)\b""",
    re.VERBOSE,
)
# With `using namespace metal`, a second meaning for one of these makes its uses ambiguous.
_LIBRARY = """abs absdiff acos all any array asin atan atan2 atomic ceil clamp clz copysign cos
    cross ctz distance divide dot exp exp10 exp2 fabs fast fdim floor fma fmax fmin fmod fract
    frexp isfinite isinf isnan ldexp length log log10 log2 matrix max min mix modf mulhi
    normalize popcount pow powr precise rint rotate round rsqrt sampler saturate select sign
    signbit sin sincos smoothstep sqrt step tan tanh transpose trunc vec"""
_SPACE = r"\b(device|constant|threadgroup|thread)\b"


@cache
def _clang():
    for name in ["clang-19", "clang", *(f"clang-{version}" for version in range(25, 14, -1))]:
        if found := shutil.which(name):
            command = [found, *_FRONT_END.split()]
            if not subprocess.run([*command, "-"], input=b"", capture_output=True).returncode:
                return command
    return None


def _names(text):
    """Problems with words, as positions and messages."""
    for word in _FORBIDDEN.finditer(text):
        yield word.start(), f"Metal reserves or lacks `{word[0]}`"
    own = re.findall(r"\btypedef\b[^;]*?(\w+)\s*;|\bstruct\s+(\w+)", text)
    own = [alias or struct for alias, struct in own]
    types = "|".join([rf"(?:{_SCALARS})[234]?", "void", r"simdgroup_\w+8x8", "atomic_u?int", *own])
    functions = re.findall(rf"\b(?:{types})\s+(\w+)\s*\(", text)
    for name in sorted({*own, *functions} & {*_LIBRARY.split()}):
        yield re.search(rf"\b{name}\b", text).start(), f"`{name}` is a name in Metal's library"
    # OpenCL would take these to be `thread`.
    for star in re.finditer("[*&]", text):
        words = re.search(r"[\w\s]*$", text[max(0, star.start() - 80) : star.start()])[0]
        if re.search(rf"\b({types})\s*(const\s*)?$", words) and not re.search(_SPACE, words):
            yield star.start(), "a pointer or reference must name its address space"


def _parameters(kernel):
    indices = []
    for name, kind, passed, attribute in kernel.parameters:
        if passed == "value":
            if not re.fullmatch(_POSITIONS, attribute or "", re.VERBOSE):
                yield f"{name} is passed by value, so it needs the attribute of a position"
            elif not re.fullmatch(r"(const )?(uint|ushort|u32|u16)[23]?", kind):
                yield f"the position {name} cannot be of type {kind}"
        elif not (index := re.fullmatch(r"buffer\((\d+)\)", attribute or "")):
            yield f"{name} needs the attribute buffer(index)"
        elif not {"device", "constant"} & set(kind.split()):
            yield f"the buffer {name} must be in device or constant memory"
        else:
            indices.append(int(index[1]))
    if len(set(indices)) < len(indices) or max(indices, default=0) >= MOST_BUFFERS:
        yield f"buffer indices must be unique and under {MOST_BUFFERS}, not {indices}"


def _limits(text, kernel):
    """Assertions for clang, which knows the sizes."""
    total = "0"
    for keyword in re.compile(r"\bthreadgroup\b").finditer(text, kernel.body[0], kernel.body[-1]):
        if array := shared_array(text, keyword.start()):
            aligned = f"({total} + ({array.alignment}) - 1) / ({array.alignment})"
            total = f"{aligned} * ({array.alignment}) + sizeof({array.type}{array.extents})"
    yield f"{total} <= {MOST_THREADGROUP_BYTES}", "too much threadgroup memory"
    if bound := kernel.bound:
        yield f"0 < ({bound}) && ({bound}) <= {MOST_THREADS}", "too many threads, or none"
    for each in kernel.parameters:
        if each.passed == "reference":
            yield f"sizeof({each.type}) <= {MOST_CONSTANT_BYTES}", "too many bytes of constants"


def _inspect(source):
    """The problems that need no compiler, and the text for the compiler."""
    text = without_comments(source)
    problems, assertions, placed = list(_names(text)), [], 0
    try:
        for kernel in signatures(text, "metal"):
            problems += [(kernel.body[0], f"{kernel.name}: {each}") for each in _parameters(kernel)]
            assertions += [
                f'static_assert({condition}, "{kernel.name}: {message}");'
                for condition, message in _limits(text, kernel)
            ]
            placed += sum(each.attribute is not None for each in kernel.parameters)
    except BuildError as error:
        return [str(error)], source
    placed += len(re.findall(r"\[\[max_total_threads_per_threadgroup\(.*?\)\]\]\s*kernel\b", text))
    messages = [f"line {line_at(text, at)}: {message}" for at, message in problems]
    if placed != text.count("[["):
        found = sorted(set(re.findall(r"\[\[\s*(\w+)", text)))
        messages.append(f"an attribute is unknown or misplaced, among {found}")
    return messages, "\n".join([source, *assertions])


def check_metal(sources):
    """Raises `AssertionError` with all that is wrong. `source_i` in it is `sources[i]`."""
    clang = require(_clang(), "no clang that reads C++ for OpenCL: `sudo apt install clang-19`")
    problems, files = [], []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name("metal_stdlib.h"), Path(folder, "metal_stdlib"))
        for source, i in {source: i for i, source in enumerate(sources)}.items():
            messages, text = _inspect(source)
            problems += [f"source_{i}: {message}" for message in messages]
            files.append(f"source_{i}")
            Path(folder, files[-1]).write_text(text)
        if files:
            done = subprocess.run(
                [*clang, "-I.", *files], cwd=folder, capture_output=True, text=True
            )
            problems += [done.stderr or f"clang ended with {done.returncode}"] * bool(
                done.returncode
            )
    if problems:
        raise AssertionError("\n".join(problems)[:10_000])
