"""The GPU's attention kernels: which is chosen, the tiles that it skips, and its machine code."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import testing
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule import attention as shared
from gpudsl.compiler.schedule.gpu import attention
from gpudsl.interpreters import CUDA, Metal
from gpudsl.interpreters.gpu import device
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_attention import assert_rounded_once, operands
from tests import nvidia
from tests.compiler.test_gpu_schedule import ARCHITECTURES
from tests.gpus import altered

attend = gd.nn.attention
HALF, BFLOAT, FLOAT = gd.float16, gd.bfloat16, gd.float32


@pytest.fixture(params=["cuda-sim", "metal-sim"])
def simulator(request):
    kind = CUDA if request.param == "cuda-sim" else Metal
    return lambda **options: kind(simulate=True, cache=False, **options)


def causal(q, k, v):
    return attend(q, k, v, causal=True, offset=k.shape[-2] - q.shape[-2])


def specs(batch, rows, keys, head, dtype):
    return [gd.Spec((*batch, length, head), dtype) for length in (rows, keys, keys)]


def kernels(f, arguments, on="cuda", arch=None):
    return value(gd.explain(f, *arguments, on=on, arch=arch or ARCHITECTURES[on])).kernels


def caller(on):
    return lambda f, *args: value(gd.jit(f, on=on)(*args))


@pytest.mark.parametrize(
    ("on", "shape", "emitters"),
    [
        *(("cuda", ((64,), 999, 999, n, HALF), ["mma attention"]) for n in (24, 64, 80, 96, 128)),
        ("cuda", ((64,), 999, 999, 128, BFLOAT), ["mma attention"]),
        ("cuda", ((64,), 999, 999, 256, HALF), ["attention"]),
        ("cuda", ((64,), 999, 999, 64, FLOAT), ["attention"]),
        ("metal", ((64,), 999, 999, 128, FLOAT), ["simdgroup attention"]),
        ("metal", ((64,), 999, 999, 80, HALF), ["simdgroup attention"]),
        ("opencl", ((64,), 999, 999, 64, HALF), ["attention"]),
        *((on, ((), 1, 10**5, 128, HALF), ["decode attention", "general"]) for on in ARCHITECTURES),
        ("cuda", ((64, 32), 1, 4096, 128, HALF), ["decode attention"]),
        *(("cuda", ((8,), n, 10**6, 128, HALF), ["mma attention", "general"]) for n in (12, 64)),
    ],
)
def test_the_kernel_suits_the_shape(on, shape, emitters):
    assert [kernel.emitter for kernel in kernels(causal, specs(*shape), on)] == emitters


def test_a_float32_result_keeps_weights_that_float16_cannot():
    def wide(*xs):
        return attend(*(x.astype(FLOAT) for x in xs))

    for dtype, emitter in ((HALF, "attention"), (BFLOAT, "mma attention")):
        assert [x.emitter for x in kernels(wide, specs((64,), 99, 99, 64, dtype))] == [emitter]


@pytest.fixture
def visits(monkeypatch, capfd):
    """Runs a function, and counts the tiles of keys that its blocks take in."""

    def counting(add_tile):
        def counted(self, *args):
            with self.builder.when(self.thread == 0):
                self.builder.emit(ir.Print(("tile",)))
            add_tile(self, *args)

        return counted

    for emitter in (attention.TensorCores, attention.ThreadTiles, attention.Decoding):
        monkeypatch.setattr(emitter, "add_tile", counting(emitter.add_tile))
    on = CUDA(simulate=True, cache=False)

    def count(f, *cases):
        jitted, counts = gd.jit(f, on=on), []
        for args in cases:
            assert_rounded_once(lambda _, *xs: value(jitted(*xs)), f, *args)
            counts.append(capfd.readouterr().out.count("tile"))
        return counts

    return count


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_causal_attention_skips_the_tiles_above_the_diagonal(visits, dtype):
    q, k, v = operands((), 256, 256, 16, 16, dtype)
    spoilt = v.copy()
    spoilt[130, 3] = np.inf  # Two blocks have that behind the mask, and so take in all four tiles.
    assert visits(lambda *xs: [causal(*xs)], (q, k, v), (q, k, spoilt)) == [1 + 2 + 3 + 4, 15]


def test_a_length_in_a_tensor_ends_the_keys_of_a_single_query(visits):
    def f(q, k, v, lengths):
        return [attend(q, k, v, gd.arange(256) < lengths[:, None, None])]

    heads = operands((2,), 1, 256, 128, 128, HALF)  # A tile has 32 keys.
    cases = [(*heads, np.array(x, np.int32)) for x in ([256, 256], [33, 96], [0, 1])]
    assert visits(f, *cases) == [16, 2 + 3, 1 + 1]


def test_the_empty_slots_of_a_cache_are_skipped_whatever_they_hold(visits):
    def f(q, k, v, offset):
        return [attend(q, k, v, causal=True, offset=offset)]

    (q, _, _), (_, k, v) = (operands((heads,), 1, 256, 128, 128, HALF) for heads in (8, 2))
    k[:, 100:] = v[:, 100:] = np.nan  # A tile has 32 keys, and a block has a group of heads.
    assert visits(f, *((q, k, v, np.array(x)) for x in (0, 32, 99))) == [2 * 1, 2 * 2, 2 * 4]


def test_halves_with_an_offset_keep_the_tensor_cores():
    def f(q, k, v, offset):
        return attend(q, k, v, causal=True, offset=offset)

    found = kernels(f, [*specs((64,), 999, 4096, 128, HALF), np.int32(0)])
    assert [kernel.emitter for kernel in found] == ["mma attention"]


def banded(i, j, offsets, width):
    return (abs(i + offsets - j) < width) | (j < 2)


MASKS = {  # Each with the counts for two cases, of 2 x 8 tiles. The second may overflow.
    "a window and a sink": (banded, [4 + 4, 16]),
    "added": (lambda i, j, _, width: gd.where(j - width > i, -np.inf, 0.0), [2 + 3, 16]),
    "narrow integers": (lambda i, j, offsets, _: (offsets * 0 + j).astype(gd.int8) < -64, [12, 12]),
}


@pytest.mark.parametrize("name", MASKS)
def test_any_mask_that_compares_positions_skips_tiles(visits, name):
    mask, counts = MASKS[name]

    def f(q, k, v, offsets, width):
        return [attend(q, k, v, mask(gd.arange(128)[:, None], gd.arange(512), offsets, width))]

    heads, offsets = operands((), 128, 512, 16, 16, HALF), np.full((128, 1), 192)
    cases = [(*heads, offsets, np.array(width)) for width in (9, np.iinfo(np.int64).min + 99)]
    cases[1] = (*heads, offsets << 55, cases[1][-1])
    assert visits(f, *cases) == counts


def test_a_mask_that_many_heads_share_is_not_stored():
    def f(q, k, v, offsets):
        i, j = gd.arange(4096)[:, None], gd.arange(4096)
        return attend(q, k, v, banded(i, j, offsets[:, None, None, None], 100))

    arguments = *specs((4, 32), 4096, 4096, 64, HALF), gd.Spec((4,), gd.int32)
    assert [kernel.emitter for kernel in kernels(f, arguments)] == ["mma attention"]


def test_a_single_query_fills_the_device_and_shared_keys_are_read_once(visits, monkeypatch):
    routines, routine = [], attention.Decoding.routine
    monkeypatch.setattr(
        attention.Decoding, "routine", lambda x: routines.append(routine(x)) or routines[-1]
    )
    kernels(attend, specs((), 1, 1 << 17, 128, HALF))
    assert routines[0].tasks == 256
    q, k, v = operands((2,), 4, 1024, 128, 128, HALF)
    grouped = q[:, :, None], k[:, None], v[:, None]
    assert visits(lambda *xs: [attend(*xs)], grouped) == [2 * 1024 // 32]


def test_blocks_take_several_tasks_and_runs_of_keys_in_any_layout(simulator, monkeypatch):
    def f(q, keys, values):
        return [attend(q, keys.mT, values.mT, gd.arange(296) >= 296 - 4 * gd.arange(70)[:, None])]

    monkeypatch.setattr(shared, "LONGEST_PRODUCT", 128)
    q, k, v = operands((2,), 70, 296, 24, 40, HALF)
    on = altered(simulator(), most_blocks=1)
    assert_rounded_once(caller(on), f, q, k.swapaxes(1, 2).copy(), v.swapaxes(1, 2).copy())


def test_the_general_emitter_agrees_on_halves_and_on_single_queries(simulator):
    def f(q, k, v):
        return causal(q, k, v), attend(q[:1], k, v)

    on = simulator(policy="cross_check")
    assert_rounded_once(caller(on), f, *operands((), 20, 300, 16, 16, BFLOAT))


@pytest.mark.parametrize(
    ("kind", "rows", "line"),
    [
        (CUDA, 64, r"wait_for_copies<0>\(\);"),
        (CUDA, 64, r"__syncthreads\(\);"),
        (CUDA, 2, r"__syncthreads\(\);"),
        (Metal, 32, r"simdgroup_barrier\(.*\);"),
    ],
)
def test_a_missing_barrier_or_wait_is_caught(kind, rows, line, monkeypatch):
    def source(kernels, dialect):
        text = right(kernels, dialect)
        *_, last = re.finditer(line, text)
        return text[: last.start()] + text[last.end() :]

    right = device.translation_unit
    monkeypatch.setattr(device, "translation_unit", source)
    f = gd.jit(attend, on=kind(simulate=True, cache=False))
    error = f(*operands((), rows, 128, 16, 16, HALF)).failure()
    assert isinstance(error, gd.KernelFailed)
    assert re.search("race|uninitialised|cp.async", error.message)


def instructions(f, arguments):
    cubin, log = nvidia.cubin(kernels(f, arguments)[0].source, "sm_90")
    assert nvidia.spills(log) == 0
    return re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)", nvidia.sass(cubin))


def test_both_products_of_halves_are_on_tensor_cores():
    found = instructions(attend, specs((64,), 2048, 2048, 64, HALF))
    assert found.count("HMMA.16816.F32") == 32 + 2 * 32  # Each weight is two halves.
    assert found.count("LDSM.16.MT88.4") == 16
    assert "LDGSTS.E.BYPASS.128" in found
    assert not [x for x in found if re.match(r"LDG\.|STS|LDS\b(?! RZ)\.", x)]


def test_a_single_query_reads_whole_vectors():
    found = instructions(attend, specs((8,), 1, 8192, 128, HALF))
    assert {x for x in found if x.startswith("LDG")} == {"LDG.E.128.CONSTANT"}


@pytest.mark.sweep
def test_the_heaviest_kernels_spill_no_registers():
    def biased(q, k, v, bias):
        return attend(q, k, v, bias, causal=True)

    cases = [
        (biased, [*specs((32,), 2001, 2001, 128, BFLOAT), gd.Spec((2001, 2001), BFLOAT)]),
        (causal, specs((32,), 2001, 70_001, 128, BFLOAT)),
        (causal, specs((32,), 4, 8001, 128, HALF)),
    ]
    sources = [kernels(*case)[0].source for case in cases]
    _, logs = nvidia.oldest_reports([(source, "sm_80") for source in sources])
    logs += [nvidia.cubin(source, "sm_90")[1] for source in sources]
    assert list(map(nvidia.spills, logs)) == [0] * 6


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_queries_that_a_layer_computes_reach_the_tensor_cores(dtype):
    def block(x, w):
        heads = gd.split(gd.tanh(x @ w), 3, axis=-1)
        return causal(*(each.reshape(len(x), -1, 2, 32).transpose(0, 2, 1, 3) for each in heads))

    for length in (80, 1 << 14):
        planned = kernels(block, [gd.Spec(shape, dtype) for shape in [(4, length, 64), (64, 192)]])
        assert planned[-1].emitter == "mma attention"
    x, w = (np.random.default_rng(0).normal(size=n).astype(dtype) for n in [(1, 80, 64), (64, 192)])
    assert testing.check(gd.jit(block).program(x, w / dtype(8)), on="cuda-sim").ok
