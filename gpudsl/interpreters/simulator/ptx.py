"""Translates to C++ the inline PTX instructions that the simulator knows."""

import re

from gpudsl.interpreters.simulator.text import closing, refuse, split

_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32"
_MMA_OPERANDS = "{ffff}{rrrr}{rr}{ffff}"
_MMA_BODY = (
    "SimFragments sim_m = {{$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}};"
    ' sim_mma(SIM_SITE("mma.sync"), BFLOAT, &sim_m);'
    " $0 = sim_m.c[0]; $1 = sim_m.c[1]; $2 = sim_m.c[2]; $3 = sim_m.c[3];"
)
_LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16"
_LDMATRIX_BODY = (
    'unsigned sim_w[4]; sim_ldmatrix(SIM_SITE("ldmatrix"), {}, $4, sim_w);'
    " $0 = sim_w[0]; $1 = sim_w[1]; $2 = sim_w[2]; $3 = sim_w[3];"
)

# The constraint of each operand, how many of them are results, and the statements.
_INSTRUCTIONS = {
    "cvt.f32.f16": ("fh", 1, "$0 = sim_from_half($1);"),
    "cvt.rn.f16.f32": ("hf", 1, "$0 = sim_to_half($1);"),
    _MMA.format("f16"): (_MMA_OPERANDS, 4, _MMA_BODY.replace("BFLOAT", "false")),
    _MMA.format("bf16"): (_MMA_OPERANDS, 4, _MMA_BODY.replace("BFLOAT", "true")),
    _LDMATRIX.format(""): ("{rrrr}[r]", 4, _LDMATRIX_BODY.format("false")),
    _LDMATRIX.format(".trans"): ("{rrrr}[r]", 4, _LDMATRIX_BODY.format("true")),
    "cp.async.cg.shared.global": ("[r][l]16r", 0, "sim_copy_async($0, $1, $2);"),
    "cp.async.commit_group": ("", 0, "sim_commit_copies();"),
    "cp.async.wait_group": ("n", 0, "sim_wait_for_copies($0);"),
}
_SIZES = {"h": 2, "r": 4, "f": 4, "n": 4, "l": 8}

_OPENING = re.compile(r"\w+\s*(volatile|__volatile__)?\s*(?=\()")
_OPERAND = re.compile(r'"([=+]?)(\w)"\s*(\(.*\))', re.DOTALL)


def statement(text: str, keyword: int) -> str:
    """What the `asm` at this position must expand to."""
    if not (opening := _OPENING.match(text, keyword)):
        raise refuse(text, keyword, "expected an asm statement")
    template, *sections = split(text[opening.end() + 1 : closing(text, opening.end())], ":") or [""]
    instruction = "".join(re.findall(r'"([^"]*)"', template))
    name, *rest = re.sub(r"\\[nt]", " ", instruction).replace(";", " ;").split() or [""]
    if name not in _INSTRUCTIONS:
        known = ", ".join(_INSTRUCTIONS)
        raise refuse(text, keyword, f"unknown PTX instruction `{name}`; the known are {known}")
    form, results, body = _INSTRUCTIONS[name]

    given = [_OPERAND.fullmatch(x) for section in sections[:2] for x in split(section)]
    operands = {f"%{i}": match.groups() for i, match in enumerate(given) if match}
    tokens = re.findall(r"%\d+|[^,]", "".join(rest))
    used = [operands[token] for token in tokens if token in operands]
    constraints = "".join(operands[token][1] if token in operands else token for token in tokens)
    modes = [mode for mode, _, _ in used]
    if constraints != f"{form};" or "" in modes[:results] or "=" in modes[results:]:
        raise refuse(text, keyword, f"the operands or constraints do not fit `{name}`")

    sizes = " && ".join(f"sizeof{value} == {_SIZES[letter]}" for _, letter, value in used)
    sizes = sizes or "true"
    body = re.sub(r"\$(\d+)", lambda m: used[int(m[1])][2], body)
    code = f'({{ static_assert({sizes}, "an operand does not fit its constraint"); {body} }})'
    return " ".join(code.split()) + ("" if opening[1] else " SIM_DROP")
