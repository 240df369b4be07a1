"""The tiles of keys that the CPU's attention kernels take in."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule.cpu import attention, decoding
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.test_attention import assert_as_the_oracle, operands


@pytest.fixture
def visits(monkeypatch, capfd):
    """Checks a function, and counts the tiles that each query, or each panel of them, scores."""

    def counting(method):
        def counted(self, *args):
            self.builder.emit(ir.Print((f"tile of {self.tile_lanes}",)))
            return method(self, *args)

        return counted

    monkeypatch.setattr(decoding.Decoding, "weigh", counting(decoding.Decoding.weigh))
    monkeypatch.setattr(attention._Attention, "score", counting(attention._Attention.score))
    on = LLVM(cache=False, threads=1)

    def count(f, *cases):
        jitted, printed = gd.jit(f, on=on), []
        for args in cases:
            assert_as_the_oracle(lambda _, *xs: jitted(*xs).unwrap(), f, *args)
            printed.append(capfd.readouterr().out.splitlines())
        return printed

    return count


def cached(q, k, v, offset):
    return [gd.nn.attention(q, k, v, causal=True, offset=offset)]


def test_a_single_query_reads_only_the_tiles_up_to_its_offset(visits):
    q, (_, k, v) = operands((6,), 1, 1, 16, 1)[0], operands((2,), 1, 1024, 16, 16)
    printed = visits(cached, *((q, k, v, np.int32(x)) for x in (-1, 0, 63, 64, 1023)))
    assert [len(lines) / 6 for lines in printed] == [0, 1, 1, 2, 16]


def test_many_queries_skip_the_tiles_above_the_diagonal_unless_a_value_is_not_finite(visits):
    q, k, v = operands((), 288, 960, 16, 16)  # Tiles have 96 keys.
    spoilt = v.copy()
    spoilt[200, 3], spoilt[500, 3] = np.inf, np.nan
    printed = visits(cached, (q, k, v, np.int32(0)), (q, k, spoilt, np.int32(0)))
    queries = [sum(int(line.split()[-1]) for line in lines) for lines in printed]
    assert queries == [96 * (1 + 2 + 3), 96 * (2 + 3 + 3)]
