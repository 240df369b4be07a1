"""The structure of GPU plans, which needs no device."""

import math
import re
from functools import partial

import pytest

import gpudsl as gd
from benchmarks import workloads
from gpudsl.interpreters import CUDA, Metal, OpenCL
from tests.compiler.test_fusion import ONE_KERNEL, chain, normalise, stencil
from tests.gpus import altered
from tests.scaling import assert_linear

ARCHITECTURES = {"cuda": "sm_90", "metal": "apple9", "opencl": "generic"}
softmax = partial(workloads.softmax, gd)


def plan_of(f, *shapes, on="cuda", arch=None, dtype=gd.float32):
    arch = arch or ARCHITECTURES[on if isinstance(on, str) else on.name.removesuffix("-sim")]
    return gd.explain(f, *(gd.Spec(shape, dtype) for shape in shapes), on=on, arch=arch).unwrap()


def layouts(*args, **options):
    kernels = plan_of(*args, **options).kernels
    return [re.search(r"// \w+: (.*)", each.source)[1] for each in kernels]


def team(layout):
    return int(re.match(r"teams of (\d+)", layout)[1])


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name, on):
    f, shapes = getattr(workloads, name), workloads.WORKLOADS[name].shapes
    assert len(plan_of(partial(f, gd), *shapes, on=on).kernels) == 1


@pytest.mark.parametrize(
    ("dtype", "lanes"), [(gd.float32, 4), (gd.float64, 2), (gd.float16, 8), (gd.int8, 16)]
)
@pytest.mark.parametrize("length", [10**7, 10**7 + 1])
def test_a_long_map_moves_16_bytes_at_a_time(dtype, lanes, length):
    (kernel,) = plan_of(gd.add, (length,), (length,), dtype=dtype).kernels
    assert f"{lanes} adjacent lanes" in kernel.source
    assert (kernel.source.count("(const uint4*)"), kernel.source.count("(uint4*)")) == (2, 1)


def test_rows_that_are_not_aligned_stay_coalesced():
    assert "interleaved" in layouts(lambda x: x[:, 1:] + 1, (4096, 4096))[0]


def test_longer_rows_get_larger_teams():
    lengths = [8, 64, 512, 4096, 1 << 15]
    teams = [team(*layouts(lambda x: x.sum(1), ((1 << 26) // n, n))) for n in lengths]
    assert teams == sorted(teams)
    assert teams[0] < 32 < teams[-1]


def test_warps_shuffle_and_only_larger_teams_need_barriers():
    warp, block = (plan_of(gd.sum, (n,)).kernels[0].source for n in (32, 4096))
    assert (warp.count("__shfl_xor_sync"), warp.count("__syncthreads")) == (5, 0)
    assert (block.count("__shfl_xor_sync"), block.count("__syncthreads")) == (5, 2)
    assert "shuffle" not in plan_of(gd.sum, (32,), on="metal", arch="mac2").kernels[0].source


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10**8,), 0), ((3, 10**7), 1), ((10**7, 3), 0), ((10**5, 1000), 0), ((10**4, 10**4), 1)],
)
def test_no_thread_loops_alone_over_a_long_axis(shape, axis, on):
    for reduce in (gd.sum, gd.argmax):
        first, *rest = plan_of(partial(reduce, axis=axis), shape, on=on).kernels
        size = team(re.search(r"// general: (.*)", first.source)[1])
        tasks = math.prod(map(int, re.findall(r"\d+", first.summary.partition("]")[0])))
        assert size > 1
        assert tasks * size >= 16_384
        assert bool(rest) == (shape != (10**4, 10**4))
        assert not any("atomic" in each.source for each in (first, *rest))


def test_there_is_no_way_around_a_barrier():
    """Each way around one doubles the time that PoCL takes to compile what follows."""

    def peaks(x):
        return (x - x.max(1, keepdims=True)).sum(1).max(1)

    for f, shapes in [(peaks, [(32, 2000, 64)]), (gd.matmul, [(300, 300)] * 2)]:
        source = plan_of(f, *shapes, on="opencl").kernels[0].source
        heads, around = {}, set()
        for indent, word in re.findall(r"^( +)(\w+)", source, re.MULTILINE):
            heads[len(indent)] = word
            if word == "barrier":
                around |= {heads[depth] for depth in range(2, len(indent), 2)}
        assert around == {"do"}


def test_columns_are_reduced_by_teams_that_lie_apart():
    assert "down columns" in layouts(lambda x: x.sum(0), (4096, 2048))[0]


def test_transposes_go_through_tiles():
    assert layouts(lambda x: x + x.mT, (3, 500, 500)) == ["transposing tiles of 32 x 32"]
    assert layouts(lambda x: x.T, (3, 10**6))[0].startswith("teams")


def test_a_row_too_long_for_shared_memory_is_computed_again_and_not_stored():
    def weights(x):
        return gd.exp(x) / gd.exp(x).sum(1, keepdims=True)

    for length, tables in [(2048, 1), (50_000, 0)]:
        (kernel,) = plan_of(weights, (4096, length)).kernels
        assert (kernel.loops.count("table("), kernel.loops.count("exp(")) == (tables, 2 - tables)


def dense(x, w, b):
    return gd.tanh((x - 1) @ w.T + b)


@pytest.mark.parametrize(
    ("on", "arch", "dtype", "size", "emitters"),
    [
        ("cuda", "sm_90", gd.float32, 200, ["matmul"]),
        ("cuda", "sm_90", gd.float32, 2000, ["general", "blas", "general"]),
        ("cuda", "sm_90", gd.float64, 2000, ["general", "blas", "general"]),
        ("cuda", "sm_90", gd.float16, 2000, ["general", "blas", "general"]),
        ("cuda", "sm_80", gd.bfloat16, 200, ["mma"]),
        ("cuda", "sm_75", gd.float16, 200, ["matmul"]),
        ("metal", "apple7", gd.float32, 2000, ["simdgroup"]),
        ("metal", "apple9", gd.float16, 200, ["simdgroup"]),
        ("metal", "mac2", gd.float32, 200, ["matmul"]),
        ("opencl", "generic", gd.float32, 2000, ["matmul"]),
    ],
)
def test_who_multiplies_and_what_joins_the_kernel(on, arch, dtype, size, emitters):
    shapes = (size, size), (size, size), (size,)
    plan = plan_of(dense, *shapes, on=on, arch=arch, dtype=dtype)
    assert [each.emitter for each in plan.kernels] == emitters


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16])
def test_halves_that_another_kernel_made_reach_the_tensor_cores(dtype):
    def f(x, a, b):
        return gd.tanh(gd.tanh(x * 2) @ a) @ b

    plan = plan_of(f, *[(448, 448)] * 3, dtype=dtype)
    assert [each.emitter for each in plan.kernels] == ["general", "mma", "mma"]
    assert plan.peak_bytes <= 6 * 2 * 448**2


def test_the_library_declines_what_it_cannot_address():
    square = (2000, 2000)
    for f, emitter in [(lambda a: a.T @ a[:, 5:], "blas"), (lambda a: a[::-1] @ a, "matmul")]:
        assert [each.emitter for each in plan_of(f, square).kernels] == [emitter]


def test_a_small_result_of_a_long_product_is_split():
    assert [x.emitter for x in plan_of(gd.matmul, (32, 10**6), (10**6, 32)).kernels] == [
        "matmul",
        "general",
    ]


def test_fusion_splits_before_it_would_pass_a_limit():
    def many(x, *xs):
        for k, each in enumerate(xs):
            x = x * (k + 0.5) + each[k : k + 100] - each[200 + k : 300 + k]
        return x

    shapes = [(100,)] + [(500,)] * 120
    for changes in [{}, {"buffers": 8}, {"argument_bytes": 128}]:
        target = altered(Metal(simulate=True), **changes)
        for kernel in plan_of(many, *shapes, on=target).kernels:
            buffers = kernel.source.count("[[buffer(") - 1
            fields = re.search(r"struct \w+ \{(.*)\}", kernel.source)[1].count(";")
            assert buffers <= changes.get("buffers", 30)
            assert 8 * buffers + 4 * fields <= changes.get("argument_bytes", 4096)


def test_a_device_too_small_for_one_operation_says_so():
    target = altered(CUDA(simulate=True), argument_bytes=16)
    error = gd.jit(gd.add, on=[target, "cpu"])([1], [2])
    assert error == gd.GPUSuccess(3)
    assert "bytes of arguments" in gd.jit(gd.add, on=target)([1], [2]).failure().message


def test_indices_are_as_wide_as_the_data_needs():
    for length, kind in [(2**31, "u32"), (2**31 + 8, "u64")]:
        (kernel,) = plan_of(lambda x: x[-4:] + 1, (length,), dtype=gd.int8).kernels
        assert f"{kind} r0 = threadIdx.x" in kernel.source


@pytest.mark.parametrize("kind", [CUDA, Metal, OpenCL])
def test_emitting_needs_a_device_or_an_arch(kind, monkeypatch):
    def none(_):
        raise gd.DeviceUnavailable("unplugged")

    monkeypatch.setattr(kind, "devices", none)
    for arch in (None, "z80", 90):
        error = gd.explain(gd.exp, gd.Spec(3, gd.float32), on=kind(), arch=arch).failure()
        assert isinstance(error, gd.InvalidArgument)
    assert plan_of(gd.exp, (3,), on=kind()).kernels


@pytest.mark.parametrize(("f", "size"), [(chain, 400), (stencil, 30), (normalise, 10)])
def test_planning_is_linear_in_the_graph(f, size):
    assert_linear(lambda steps: plan_of(partial(f, steps), (1000, 8)), size)


BATCHED = {
    "gelu": (partial(workloads.gelu, gd), lambda n: [(n,)]),
    "softmax": (softmax, lambda n: [(n, 100)]),
    "layer_norm": (partial(workloads.layer_norm, gd), lambda n: [(n, 64), (64,), (64,)]),
    "dense": (dense, lambda n: [(n, 32), (48, 32), (48,)]),
    "mean over the batch": (lambda x: x.mean(axis=0), lambda n: [(n, 50)]),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_hundred_batch_sizes_share_a_handful_of_kernels(name):
    f, shapes = BATCHED[name]
    texts = {x.source for n in range(1, 101) for x in plan_of(f, *shapes(n)).kernels}
    assert len(texts) <= 8
