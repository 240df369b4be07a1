"""Planted bugs are reported, and their corrected forms give the right answer."""

import re
import shutil
import struct

import numpy as np
import pytest

from gpudsl.interpreters.simulator import Fault, build, native
from tests.simulator.kernels import buffer, kernel, run, source
from tests.tools import require

X = np.arange(1000, 1128, dtype=np.uint32)
MIRRORED = X.reshape(2, 64)[:, ::-1].ravel()
SWAPPED = X.reshape(-1, 2)[:, ::-1].ravel()
FIRSTS = np.repeat(X[::64], 64)

PRELUDE = """
struct Many { u32 words[64]; };
FUNCTION u32 last(uint4 v) { return v.w; }
FUNCTION void meet() { BARRIER; }
FUNCTION u32 find(u32 n) { for (u32 j = 0; j < 64; ++j) if (j == n) return j; return 0; }
FUNCTION u32 deep(u32 n) { return n ? deep(n - 1) + 1 : 0; }
"""
FILL = "SHARED u32 s[64]; s[t] = x[i];"
ALIGNED = f"alignas(16) {FILL} BARRIER;"
OUT = "out-of-bounds access"

# <<wrong|right>> marks the bug. Then come the message, and the output of the corrected kernel.
CASES = {
    "read_past_end": ("y[i] = x[i<< + 1|>>];", f"{OUT}.*block 1, thread 63 reads.*512 of.* x", X),
    "read_before_start": ("y[i] = x[int(i)<< - 1|>>];", f"{OUT}.*offset -4 of argument x", X),
    "write_past_end": ("y[i<< + 1|>>] = x[i];", f"{OUT}.*writes 4 bytes at offset 512 of.* y", X),
    "index_wraps": ("y[i] = x[i<< - 1|>>];", f"{OUT}.*far outside", X),
    "unused_read": ("u32 v = x[i<< + 1|>>]; y[i] = x[i];", OUT, X),
    "null": ("y[i] = <<((IN_GLOBAL u32*)0)|x>>[i];", OUT, X),
    "shared_past_end": (
        "SHARED u32 s[<<63|64>>]; SHARED u32 r[64]; s[t] = x[i]; y[i] = s[t];",
        rf"{OUT}.*offset 252 of shared array s \(252 bytes\)",
        X,
    ),
    "local_past_end": ("u32 v[4]; v[t % <<5|4>>] = x[i]; y[i] = v[t % 4];", OUT, X),
    "write_to_const": (
        "<<((IN_GLOBAL u32*)x)|y>>[i] = x[i];",
        "write to read-only memory.*argument x",
        X,
    ),
    "vector_read_past_end": (
        "uint4 v = *(const IN_GLOBAL uint4*)(x + i / 4 * 4<< + 4|>>); y[i] = v.x + i % 4;",
        f"{OUT}.*reads 16 bytes",
        X,
    ),
    "vector_argument_past_end": (
        "y[i] = last(*(const IN_GLOBAL uint4*)(x + i / 4 * 4<< + 4|>>)) - 3 + i % 4;",
        OUT,
        X,
    ),
    "vector_copy_past_end": (
        "if (i <<<=|<>> 32) ((IN_GLOBAL uint4*)y)[i] = ((const IN_GLOBAL uint4*)x)[i % 32];",
        f"{OUT}.*writes 16 bytes",
        X,
    ),
    "struct_copy_past_end": (
        "if (t == 0) *(IN_GLOBAL Many*)(y + i) = *(const IN_GLOBAL Many*)(x + i<< + 1|>>);",
        OUT,
        X,
    ),
    "misaligned_read": (
        "uint2 v = *(const IN_GLOBAL uint2*)(x + <<i|i / 2 * 2>>); y[i] = v.x + i % 2;",
        "misaligned access.*thread 1 reads 8 bytes at offset 4",
        X,
    ),
    "misaligned_write": (
        "if (t % 4 == 0) *(IN_GLOBAL uint4*)(y + i<< + 2|>>) ="
        " UINT4(x[i], x[i+1], x[i+2], x[i+3]);",
        "misaligned access.*writes 16 bytes",
        X,
    ),
    "shared_not_declared_aligned": (
        f"<<|alignas(16)>> {FILL} BARRIER; uint4 v = *(const IN_SHARED uint4*)s; y[i] = v.x;",
        "misaligned access.*shared array s",
        FIRSTS,
    ),
    "read_after_write": (
        f"{FILL} <<|BARRIER;>> y[i] = s[0];",
        "data race.*thread 1 reads.*shared array s.*thread 0 wrote",
        FIRSTS,
    ),
    "write_after_read": (
        f"{FILL} BARRIER; y[i] = s[63 - t]; <<|BARRIER;>> if (t >= 32) s[t] = 0;",
        "data race.*thread 32 writes.*thread 31 read",
        MIRRORED,
    ),
    "last_of_many_readers_writes": (
        f"{FILL} BARRIER; y[i] = s[0]; <<|BARRIER;>> if (t == 63) s[0] = 0;",
        "data race.*thread 63 writes.*another thread read",
        FIRSTS,
    ),
    "shuffle_is_no_barrier": (
        f"{FILL} u32 v = SHUFFLE(t, 1); <<|BARRIER;>> y[i] = s[v];",
        "data race",
        SWAPPED,
    ),
    "two_writers": (
        "SHARED u32 s; <<|if (t == 0)>> s = x[b * 64]; BARRIER; y[i] = s;",
        "data race.*thread 1 writes.*thread 0 wrote",
        FIRSTS,
    ),
    "vector_races_with_scalar": (
        f"{ALIGNED} uint4 v = *(const IN_SHARED uint4*)s; <<|BARRIER;>> if (t == 63) s[3] = 0;"
        " y[i] = v.x;",
        "data race",
        FIRSTS,
    ),
    "global_race_in_block": (
        "y[i] = x[i]; <<|BARRIER;>> u32 v = y[i ^ 1]; BARRIER; y[i] = v;",
        "data race.*argument y",
        SWAPPED,
    ),
    "blocks_write_one_place": (
        "BARRIER; y[<<t|i>>] = x[i];",
        "data race.*block 1, thread 0 writes.*block 0, thread 0 wrote",
        X,
    ),
    "block_reads_earlier_block": (
        "y[i] = x[i]; BARRIER; u32 v = y[<<t|i>>];",
        "data race.*block 1, thread 0 reads.*block 0, thread 0 wrote",
        X,
    ),
    "block_reads_later_block": (
        "u32 v = y[<<64 + t|i>>]; BARRIER; y[i] = x[i];",
        "data race.*block 1, thread 0 writes.*block 0, thread 0 read",
        X,
    ),
    "halves_of_a_word": (
        "((IN_GLOBAL u16*)y)[2 * i] = x[i]; ((IN_GLOBAL u16*)y)[2 * (i ^ 1) + <<0|1>>] = 0;",
        "data race.*writes 2 bytes",
        X,
    ),
    "warp_barrier": (
        "SHARED u32 s[64]; s[t] = 0; BARRIER; s[t] = x[i]; <<|WARP_BARRIER;>> y[i] = s[t ^ 1];",
        "data race.*shared array s",
        SWAPPED,
    ),
    "warp_barrier_orders_one_warp": (
        f"{FILL} BARRIER; s[t] = x[i]; <<WARP_BARRIER|BARRIER>>; y[i] = s[63 - t];",
        "data race.*thread 32 writes",
        MIRRORED,
    ),
    "readers_in_two_warps": (
        f"{FILL} BARRIER; y[i] = s[0]; <<WARP_BARRIER|BARRIER>>; if (t == 63) s[0] = 0;",
        "data race.*thread 63 writes",
        FIRSTS,
    ),
    "readers_in_one_warp": (
        f"{FILL} BARRIER; y[i] = s[t & 32] - (t & 32); <<|WARP_BARRIER;>>"
        " if (t % 32 == 31) s[t & 32] = 0;",
        "data race.*thread 31 writes",
        FIRSTS,
    ),
    "warp_barrier_in_branch": (
        "if (t >= <<48|32>>) WARP_BARRIER; y[i] = x[i];",
        "divergent warp",
        X,
    ),
    "ballot_in_branch": (
        "u32 v = 0xaaaaaaaau; if (t >= <<48|32>>) v = BALLOT(t % 2); y[i] = x[i] + ~(v | v >> 1);",
        "divergent warp",
        X,
    ),
    "plain_update": (
        "<<y[t] += x[i]|ADD_GLOBAL(&y[t], x[i] RELAXED)>>;",
        "data race.*block 1",
        np.r_[X[:64] + X[64:], np.zeros(64, np.uint32)],
    ),
    "read_after_atomics": (
        f"{FILL} BARRIER; ADD_SHARED(&s[0], 1u RELAXED); <<|BARRIER;>>"
        " if (t == 63) s[1] = s[0]; BARRIER; y[i] = s[1] - 64;",
        "data race.*thread 63 reads.*updated atomically",
        FIRSTS,
    ),
    "atomics_after_a_store": (
        f"{FILL} <<|BARRIER;>> ADD_SHARED(&s[0], 1u RELAXED); BARRIER; y[i] = s[0] - 64;",
        "data race.*thread 0 wrote",
        FIRSTS,
    ),
    "atomics_after_a_read": (
        f"{FILL} BARRIER; y[i] = s[0]; <<|BARRIER;>> if (t == 63) ADD_SHARED(&s[0], 1u RELAXED);",
        "data race.*read",
        FIRSTS,
    ),
    "read_of_another_blocks_atomics": (
        "if (b == 0) ADD_GLOBAL(&y[0], 0u RELAXED); BARRIER; y[i] = x[i] + y[<<0|i>>];",
        "data race",
        X,
    ),
    "atomics_on_nothing": (
        "SHARED u32 s[64]; <<|s[t] = 0;>> ADD_SHARED(&s[t], x[i] RELAXED); y[i] = s[t];",
        "uninitialised",
        X,
    ),
    "never_written": (
        "SHARED u32 s[64]; <<if (t != 9)|>> s[t] = x[i]; BARRIER; y[i] = s[t];",
        "uninitialised shared memory.*thread 9 reads 4 bytes at offset 36",
        X,
    ),
    "written_by_last_block": (
        "SHARED u32 s[64]; <<if (b == 0)|>> s[t] = x[i]; BARRIER; y[i] = s[t];",
        "uninitialised shared memory.*block 1",
        X,
    ),
    "added_to": ("SHARED u32 s[64]; s[t] <<+|>>= x[i]; y[i] = s[t];", "uninitialised", X),
    "part_of_a_vector": (
        "alignas(16) SHARED u32 s[64]; <<if (t != 3)|>> s[t] = x[i]; BARRIER;"
        " uint4 v = *(const IN_SHARED uint4*)s; y[i] = v.x;",
        "uninitialised",
        FIRSTS,
    ),
    "exit_before_barrier": (
        "<<if (t >= 40) return;|>> BARRIER; y[i] = x[i];",
        "divergent barrier.*thread 40 exited",
        X,
    ),
    "two_barriers": (
        "if (<<t|b>> % 2) BARRIER; else BARRIER; y[i] = x[i];",
        "divergent barrier.*thread 1 waits",
        X,
    ),
    "uneven_loop": (
        "for (u32 j = t; j < <<100|128>>; j += 64) BARRIER; y[i] = x[i];",
        "divergent barrier",
        X,
    ),
    "barrier_in_another_turn": (
        "for (u32 j = 0; j < 2; ++j) if (j == <<t|b>> % 2) BARRIER; y[i] = x[i];",
        "divergent barrier.*thread 1 does in another iteration",
        X,
    ),
    "call_in_other_turns_of_two_loops": (
        "for (u32 j = 0; j < 2; ++j) for (u32 k = 0; k < 2; ++k)"
        " if (j != k && j == <<t / 32|b>>) meet(); y[i] = x[i];",
        "divergent barrier.*thread 32 does in another iteration",
        X,
    ),
    "turns_of_loops_that_ended_do_not_count": (
        "for (u32 j = 0; j < 2; ++j) { for (u32 k = 0;; ++k) if (k == find(t % 8)) break;"
        " <<if (j == t % 2)|>> BARRIER; } y[i] = x[i];",
        "divergent barrier.*another iteration",
        X,
    ),
    "shuffle_in_another_turn": (
        "for (u32 j = 0; j < 2; ++j) if (j == <<t % 2|t / 32>>) y[i] = SHUFFLE(x[i], 1);",
        "divergent warp.*thread 1 does in another iteration",
        SWAPPED,
    ),
    "shuffle_in_branch": (
        "u32 v = x[i ^ 1]; if (t >= <<48|32>>) v = SHUFFLE(x[i], 1); y[i] = v;",
        "divergent warp.*thread 48.*thread 32 exited",
        SWAPPED,
    ),
    "two_shuffles": (
        "y[i] = <<t|b>> % 2 ? SHUFFLE(x[i], 1) : SHUFFLE(x[i], 1);",
        "divergent warp",
        SWAPPED,
    ),
    "shuffle_from_nowhere": ("y[i] = SHUFFLE(x[i], <<32|1>>);", "does not exist", SWAPPED),
    "division_by_zero": ("y[i] = x[i] / (a.n<<| + 1>>);", "undefined division", X),
    "remainder_overflows": (
        "y[i] = x[i] + int(a.n + 0x80000000u) % (int(a.n) - <<1|2>>);",
        "undefined division",
        X,
    ),
    "recursion": ("y[i] = x[i] + deep(a.n<< - 1|>>);", "stack overflow", X),
    "endless_while": ("while (a.n <<==|!=>> 0) {} y[i] = x[i];", "endless loop", X),
    "endless_barriers": ("for (; a.n <<==|!=>> 0;) BARRIER; y[i] = x[i];", "endless loop", X),
}


@pytest.fixture(scope="module")
def kernels(host, language):
    bodies = {
        f"{name}_{form}": "u32 i = b * 64 + t;\n" + re.sub(r"<<(.*?)\|(.*?>?)>>", group, body)
        for name, (body, _, _) in CASES.items()
        for form, group in [("wrong", r"\1"), ("right", r"\2")]
    }
    return build(source(language, bodies, PRELUDE), language).kernels


@pytest.mark.parametrize("name", CASES)
def test_planted_bug(kernels, name, monkeypatch):
    monkeypatch.setattr(native, "MOST_STEPS", 100_000)
    monkeypatch.setattr(shutil, "which", lambda _: None)  # Finding the line takes another build.
    _, message, expected = CASES[name]
    with pytest.raises(Fault, match=message) as caught:
        run(kernels[f"{name}_wrong"], X, 128)
    assert f"in {name}_wrong" in str(caught.value)
    np.testing.assert_array_equal(run(kernels[f"{name}_right"], X, 128), expected)


@pytest.mark.parametrize(
    "statement",
    ["y[t] = x[t + 999];", "uint4 v = *(const IN_GLOBAL uint4*)(x + 1);", "if (t) BARRIER;"],
)
def test_a_fault_quotes_its_line(host, language, statement):
    require(shutil.which("addr2line") or shutil.which("llvm-addr2line"), "binutils is missing")
    text = source(language, {"k": f"t += 0;\n{statement} // here\nt += 0;"})
    (line,) = [i for i, each in enumerate(text.splitlines(), 1) if "here" in each]
    with pytest.raises(Fault, match=f"line {line}: .*// here"):
        run(build(text, language).kernels["k"], X, 128)


def test_an_overrun_into_a_neighbouring_argument_is_seen_and_changes_nothing(language):
    memory = buffer(X)
    with pytest.raises(Fault, match=f"{OUT}.*argument x"):
        kernel(language, "y[t] = 7; y[t] = x[t + 1];").launch(
            1, 64, [memory[:256], memory[256:], bytes(4)]
        )
    np.testing.assert_array_equal(memory.view(np.uint32), X)


def test_overlapping_arguments_are_one_memory(language):
    shift, memory = kernel(language, "y[t] = x[t + a.n] + 1;"), buffer(X)
    shift.launch(1, 64, [memory, memory[256:], struct.pack("I", 64)])
    np.testing.assert_array_equal(memory.view(np.uint32), X + (X >= 1064))
    with pytest.raises(Fault, match="data race"):
        shift.launch(1, 64, [memory, memory[256:], struct.pack("I", 63)])


def test_an_argument_keeps_its_alignment_and_its_protection(language):
    copy = kernel(language, "*(IN_GLOBAL uint4*)y = *(const IN_GLOBAL uint4*)x;")
    y = buffer(X)
    with pytest.raises(Fault, match="misaligned"):
        copy.launch(1, 1, [buffer(X)[8:], y, bytes(4)])
    y.flags.writeable = False
    with pytest.raises(Fault, match=r"read-only.*argument y"):
        copy.launch(1, 1, [buffer(X), y, bytes(4)])


@pytest.mark.parametrize(
    ("flags", "memory", "ordered"),
    [
        ("mem_threadgroup", "s", True),
        ("mem_device", "y", True),
        ("mem_threadgroup", "y", False),
        ("mem_device", "s", False),
        ("mem_none", "s", False),
    ],
)
def test_a_metal_barrier_orders_only_the_memory_it_names(flags, memory, ordered):
    swap = kernel(
        "metal",
        f"SHARED u32 s[64]; {memory}[t] = x[t]; threadgroup_barrier(mem_flags::{flags});"
        f" y[64 + t] = {memory}[t ^ 1];",
    )
    if ordered:
        np.testing.assert_array_equal(run(swap, X, 128, blocks=1)[64:], SWAPPED[:64])
    else:
        with pytest.raises(Fault, match="data race"):
            run(swap, X, 128, blocks=1)
