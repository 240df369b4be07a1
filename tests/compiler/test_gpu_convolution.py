"""Convolutions on GPUs: against the oracle, by their plans, and by their machine code."""

import math
import random
import re
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn
from gpudsl.compiler import pipeline
from gpudsl.compiler.schedule.gpu import context, windows
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.testing.conformance.subject import value
from tests import nvidia
from tests.compiler.test_gpu_schedule import layouts, plan_of
from tests.fuzz.harness import seeds, short_and_long
from tests.gpus import altered

KINDS = {
    "cuda-sim": partial(CUDA, simulate=True),
    "metal-sim": partial(Metal, simulate=True),
    "opencl": OpenCL,
}
CONVOLVE = {1: nn.conv1d, 2: nn.conv2d, 3: nn.conv3d}
same = partial(nn.conv2d, padding=1)
doubled = partial(nn.conv_transpose2d, stride=2, padding=1, output_padding=1)


@pytest.fixture(params=["cuda-sim", "metal-sim"])
def simulator(request):
    return KINDS[request.param]


@pytest.fixture(params=KINDS)
def gpu(request):
    return KINDS[request.param]


def case(f, *shapes, dtype=gd.float32):
    """A function, and small whole numbers for it, whose sums are exact in any order."""
    rng = np.random.default_rng(math.prod(shapes[0]))
    return f, [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def assert_agree(target, cases):
    """Runs all the cases as one program, and gives the layouts of its convolutions."""

    def program(operands):
        return [f(*xs) for (f, _), xs in zip(cases, operands, strict=True)]

    operands = [xs for _, xs in cases]
    got, wanted = (value(gd.jit(program, on=on)(operands)) for on in (target, "cpu"))
    for (f, xs), own, right in zip(cases, got, wanted, strict=True):
        label = f"{f} of {xs[0].dtype}{[x.shape for x in xs]}"
        np.testing.assert_array_equal(own.astype(float), right.astype(float), label)
    kernels = value(gd.explain(program, operands, on=target)).kernels
    return [x for each in kernels for x in re.findall(r"// convolution: (.*)", each.source)]


def layer(convolve, x, w, bias, **options):
    """It has a prologue that does not take 0 to 0, and an epilogue that reads each position."""
    y = convolve(gd.minimum(x, 1) + 1, w, bias, **options)
    return gd.maximum(y, -9) + gd.arange(y.shape[-1]).astype(y.dtype)


def random_case(seed):
    rng = random.Random(seed)
    is_transposed = rng.random() < 0.3
    rank = 2 if is_transposed else rng.choice([1, 2, 2, 3])
    groups, batch = rng.choice([1, 1, 2]), rng.choice([1, 2, 5])
    channels, outputs = rng.choice([1, 3, 8, 16, 20]), rng.choice([1, 3, 7, 9, 16, 20])
    channels = min(channels, 4) if rank == 3 else channels
    window = [
        rng.choice([1, 1, 2, 3, 3] + [5] * (rank < 3) + [35] * (rank < 2)) for _ in range(rank)
    ]
    options = {
        "stride": [rng.choice([1, 1, 2, 2, 3, 5]) for _ in window],
        "dilation": [rng.choice([1, 1, 2]) for _ in window],
        "padding": [[rng.choice([0, 0, 1, 3]) for _ in range(2)] for _ in window],
        "groups": groups,
    }
    lengths = [2 * n + rng.choice([[0, 6, 90], [0, 6, 11], [0, 3]][rank - 1]) for n in window]
    convolve, filters = CONVOLVE[rank], (groups * outputs, channels, *window)
    if is_transposed:
        convolve, filters = nn.conv_transpose2d, (groups * channels, outputs, *window)
        options["output_padding"] = [rng.randrange(stride) for stride in options["stride"]]
        lengths = [rng.choice([7, 8]) for _ in window]
    f = rng.choice([partial(layer, convolve, **options), partial(convolve, **options)])
    dtype = rng.choice([gd.float32, gd.float16, gd.float16, gd.bfloat16, gd.int64, gd.int8])
    shapes = (batch, groups * channels, *lengths), filters, (groups * outputs,)
    return case(f, *shapes, dtype=dtype)


@short_and_long
def test_random_convolutions_agree(simulator, request):
    for seed in seeds(request, 8):
        assert_agree(altered(simulator(), units=1 + seed % 2 * 99), [random_case(seed)])


def with_infinities(example):
    """An infinite weight in a corner meets the padding, and an infinite input spreads."""
    f, (x, w) = example
    x[-1, -1, -1, -1] = w[0, 0, 0, 0] = np.inf
    return f, [x, w]


def test_each_kernel_multiplies_its_padding_and_nothing_else(gpu):
    half = partial(case, dtype=gd.float16)
    cases = [
        half(same, (3, 3, 5, 5), (9, 3, 3, 3)),
        half(doubled, (2, 17, 3, 3), (17, 9, 3, 3)),
        case(partial(same, groups=3), (2, 3, 9, 7), (3, 1, 3, 3)),
        case(doubled, (2, 3, 3, 4), (3, 2, 3, 3)),
    ]
    found = assert_agree(altered(gpu()), list(map(with_infinities, cases)))
    assert sorted("tiles" in layout for layout in found) == [False, False, True, True]


def test_large_tiles_long_sums_and_many_tasks_for_a_block(simulator):
    half = partial(case, dtype=gd.float16)
    cases = [
        half(same, (5, 8, 7, 7), (128, 8, 3, 3)),
        half(lambda x, w: nn.conv2d(x, w) + 1, (3, 16, 4, 6), (24, 16, 1, 1)),
        case(partial(nn.conv1d, padding=20), (1, 7, 9), (9, 7, 40)),
        case(partial(same, groups=2), (1, 64, 19, 19), (2, 32, 3, 3)),
        case(partial(nn.conv_transpose2d, stride=3, dilation=(1, 3)), (1, 72, 2, 2), (72, 9, 2, 4)),
    ]
    found = assert_agree(altered(simulator(block_size=32), units=1, most_blocks=1), cases)
    assert any(re.search("tiles of (128 x 128|64 x 64)", layout) for layout in found)
    assert len(found) == len(cases)


@pytest.mark.parametrize("limit", [{"most_threads": 64}, {"shared_bytes": 2048}])
def test_a_device_too_small_for_tiles_convolves_directly(limit):
    target = altered(CUDA(simulate=True, block_size=32), **limit)
    (layout,) = assert_agree(target, [case(same, (2, 4, 5, 5), (10, 4, 3, 3), dtype=gd.float16)])
    assert layout.startswith("direct")


@pytest.mark.parametrize(("policy", "specialists"), [("cross_check", 2), ("general", 0)])
@pytest.mark.sweep
def test_each_policy_agrees(policy, specialists):
    cases = [
        case(same, (2, 4, 5, 5), (9, 4, 3, 3), dtype=gd.float16),
        case(partial(nn.conv_transpose2d, stride=2), (1, 2, 3, 3), (2, 2, 2, 2)),
    ]
    assert len(assert_agree(CUDA(simulate=True, policy=policy), cases)) >= specialists


def test_cross_check_catches_a_wrong_window(monkeypatch):
    def source(self, position, tap):
        return position * self.stride + tap * self.step

    monkeypatch.setattr(windows.PhaseAxis, "source", source)
    f, xs = case(same, (1, 2, 5, 5), (2, 2, 3, 3))
    error = gd.jit(f, on=CUDA(simulate=True, policy="cross_check", cache=False))(*xs).failure()
    assert "the specialist for convolution" in error.message


@pytest.mark.parametrize(("dtype", "terms"), [(gd.float16, 64 * 9), (gd.float32, 0)])
def test_cross_check_allows_for_each_term_that_tensor_cores_add(dtype, terms, monkeypatch):
    allowed, right = [], pipeline.cross_check
    monkeypatch.setattr(pipeline, "cross_check", lambda *xs: allowed.append(xs[-1]) or right(*xs))
    specs = gd.Spec((1, 64, 5, 5), dtype), gd.Spec((9, 64, 3, 3), dtype)
    value(gd.explain(same, *specs, on=CUDA(policy="cross_check"), arch="sm_90"))
    assert allowed == [terms]


def test_a_missing_barrier_is_caught(simulator, monkeypatch):
    monkeypatch.setattr(context.BlockContext, "barrier", lambda _: None)
    f, xs = case(same, (1, 4, 5, 5), (9, 4, 3, 3), dtype=gd.float16)
    error = gd.jit(f, on=simulator(cache=False))(*xs).failure()
    assert re.search("race|uninitialised", error.message)


LAYERS = {
    "3x3": (same, (64, 128, 56, 56), (128, 128, 3, 3)),
    "small images": (same, (64, 512, 7, 7), (512, 512, 3, 3)),
    "stem": (partial(nn.conv2d, stride=2, padding=3), (64, 3, 224, 224), (64, 3, 7, 7)),
    "pointwise": (nn.conv2d, (64, 256, 56, 56), (128, 256, 1, 1)),
    "volume": (partial(nn.conv3d, padding=1), (4, 64, 32, 32, 32), (64, 64, 3, 3, 3)),
    "long window": (partial(nn.conv1d, padding=64), (8, 64, 9000), (64, 64, 129)),
    "depthwise": (partial(nn.conv2d, padding=3, groups=96), (64, 96, 56, 56), (96, 1, 7, 7)),
    "groups": (partial(same, groups=32), (64, 128, 56, 56), (128, 4, 3, 3)),
    "transposed": (doubled, (64, 128, 28, 28), (128, 128, 3, 3)),
    "transposed to colours": (doubled, (64, 64, 64, 64), (64, 3, 3, 3)),
}


@pytest.mark.parametrize("on", ["cuda", "metal", "opencl"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_launch_and_stores_nothing_but_transposed_weights(name, on):
    f, *shapes = LAYERS[name]
    plan = plan_of(lambda x, w: nn.relu(f(x, w)), *shapes, on=on, dtype=gd.float16)
    assert [x.emitter for x in plan.kernels] == ["general"] * (f is doubled) + ["convolution"]
    results = f(*(gd.zeros(shape) for shape in shapes)).size
    elements = math.prod(shapes[0]) + (1 + (f is doubled)) * math.prod(shapes[1]) + results
    assert plan.peak_bytes <= 2 * elements + 256


@pytest.mark.parametrize(
    ("on", "arch", "dtype", "unit"),
    [
        ("cuda", "sm_90", gd.float16, "mma"),
        ("cuda", "sm_90", gd.bfloat16, "mma"),
        ("cuda", "sm_90", gd.float32, "matmul"),
        ("cuda", "sm_75", gd.float16, "matmul"),
        ("metal", "apple9", gd.float16, "simdgroup"),
        ("metal", "mac2", gd.float32, "matmul"),
    ],
)
def test_each_layer_of_a_residual_block_is_one_launch(on, arch, dtype, unit):
    def block(x, w, v, shortcut, scale):
        y = same(normalised(same(x, w, stride=2), scale), v)
        return nn.relu(normalised(y, scale) + nn.conv2d(x, shortcut, scale, stride=2))

    shapes = (32, 64, 56, 56), (128, 64, 3, 3), (128, 128, 3, 3), (128, 64, 1, 1), (128,)
    found = layouts(block, *shapes, on=on, arch=arch, dtype=dtype)
    assert [layout.partition(",")[0] for layout in found] == [unit] * 3


def normalised(x, scale):
    return nn.relu(x * scale[:, None, None] + scale[:, None, None])


@pytest.mark.parametrize(
    ("prologue", "window", "dtype", "launches"),
    [
        (normalised, 3, gd.float32, 1),
        (normalised, 11, gd.float32, 2),
        (lambda x, _: gd.exp(x), 3, gd.float32, 2),
        (lambda x, _: nn.relu(x), 3, gd.float16, 1),
        (normalised, 3, gd.float16, 2),
        (normalised, 1, gd.float16, 1),
    ],
)
def test_only_a_cheap_prologue_is_repeated_for_each_tap(prologue, window, dtype, launches):
    shapes = (8, 64, 56, 56), (64, 64, window, window), (64,)
    plan = plan_of(lambda x, w, scale: same(prologue(x, scale), w), *shapes, dtype=dtype)
    assert len(plan.kernels) == launches


def test_work_on_each_channel_leaves_the_epilogue_fused():
    def f(x, w, bias):
        return nn.gelu(same(x, w, bias) / gd.sqrt(bias)[:, None, None]) + x

    plan = plan_of(f, (8, 64, 56, 56), (64, 64, 3, 3), (64,), dtype=gd.float16)
    assert [x.emitter for x in plan.kernels] == ["convolution"]


@pytest.mark.sweep
def test_unusual_operands(simulator):
    def looped(x, w):
        return gd.fori_loop(0, 2, lambda _, y: gd.minimum(same(y, w), 2) + y, x)

    image, filters = (2, 9, 5, 6), (9, 9, 3, 3)
    cases = [
        case(lambda x, w, s: same(normalised(x, s), w), image, filters, (9,)),
        case(lambda x, w, s: doubled(normalised(x, s), w), (2, 16, 3, 3), (16, 9, 3, 3), (16,)),
        case(lambda x, w, s: nn.conv2d(normalised(x, s), w), (3, 16, 2, 4), (9, 16, 1, 1), (16,)),
        case(lambda x: same(x, gd.ones(filters, x.dtype)), image, dtype=gd.float16),
        case(lambda w: same(gd.ones(image, w.dtype), w), filters),
        case(lambda x, w: same(x[::-1, ::-1], w[::-1]), image, filters, dtype=gd.float16),
        case(lambda x, w: nn.conv1d(x[..., ::2], w, padding=1), (2, 9, 20), (9, 9, 3)),
        case(lambda x, w: same(x.mT, w.mT), image, filters, dtype=gd.bfloat16),
        case(lambda x, w: same(x > 0, w > 1), image, filters),
        case(lambda x, w: nn.conv1d((x + 1).reshape(1, 1), w, padding=4), (), (2, 1, 3)),
        case(looped, image, filters),
    ]
    assert len(assert_agree(simulator(), cases)) == len(cases)


def test_small_images_share_tiles():
    (alone,), (batched,) = (
        layouts(same, (n, 64, 7, 7), (512, 64, 3, 3), dtype=gd.float16) for n in (1, 256)
    )
    assert "128 x 128" in batched
    assert "128 x 128" not in alone


@pytest.mark.parametrize("side", [1, 2])
def test_the_smallest_images_are_tiled_too(side):
    def f(x, w, bias):
        return nn.relu(same(x, w, bias) + x)

    shapes = (1024, 128, side, side), (128, 128, 3, 3), (128,)
    assert [x.partition(",")[0] for x in layouts(f, *shapes, dtype=gd.float16)] == ["mma"]


def test_long_sums_with_few_results_are_split_over_the_device():
    shapes = (1, 512, 7, 7), (512, 512, 3, 3)
    plan = plan_of(lambda x, w: nn.relu(same(x, w)), *shapes, dtype=gd.float16)
    assert [x.emitter for x in plan.kernels] == ["convolution", "general"]
    assert plan.kernels[0].summary.startswith("[8, 512, 49]")


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (nn.conv1d, [(1, 1, 60010), (1, 1, 60000)]),
        (nn.conv2d, [(1, 3, 136, 136), (1, 3, 128, 128)]),
        (partial(nn.conv2d, groups=2), [(1, 4096, 5, 5), (8, 2048, 3, 3)]),
        (nn.conv2d, [(1, 2003, 5, 5), (16, 2003, 3, 3)]),
    ],
    ids=["one channel", "large window", "groups", "prime channels"],
)
def test_few_long_sums_that_chunks_of_channels_cannot_share_out_are_declined(f, shapes):
    assert "convolution" not in [x.emitter for x in plan_of(f, *shapes).kernels]


@pytest.mark.sweep
def test_the_smallest_images_and_split_sums_agree(simulator):
    split = partial(nn.conv_transpose2d, stride=(1, 2))
    cases = [
        case(partial(layer, same), (5, 4, 2, 2), (9, 4, 3, 3), (9,), dtype=gd.float16),
        case(partial(layer, nn.conv2d), (7, 4, 2, 2), (9, 4, 2, 2), (9,), dtype=gd.float16),
        case(nn.conv2d, (7, 16, 1, 1), (9, 16, 1, 1)),
        case(partial(same, groups=2), (5, 4, 1, 2), (4, 2, 3, 3)),
        case(nn.conv2d, (5, 2, 3, 3), (1, 2, 3, 3)),
        case(partial(layer, same), (1, 232, 2, 3), (9, 232, 3, 3), (9,), dtype=gd.float16),
        case(split, (2, 1024, 4, 4), (1024, 2, 2, 2)),
    ]
    assert len(assert_agree(altered(simulator(), units=4), cases)) == len(cases)


def test_a_new_shape_has_the_same_code():
    sources = {
        plan_of(same, (n, 2 * n, side, side), (256, 2 * n, 3, 3)).kernels[0].source
        for n, side in [(64, 56), (96, 40)]
    }
    assert len(sources) == 1


def test_huge_tensors_and_strides_take_wide_indices():
    huge = plan_of(same, (64, 64, 1024, 1024), (64, 64, 3, 3), dtype=gd.float16)
    assert "u64 a" in huge.kernels[0].source
    far = partial(nn.conv1d, stride=1 << 30, padding=[(0, 5 << 30)])
    for filters in (2, 9):
        assert "u64 a" in plan_of(far, (1, 16, 4), (filters, 16, 2)).kernels[0].source


def innermost_loop(sass, instruction):
    """The instructions of the shortest loop that has `instruction`."""
    lines, loops = sass.splitlines(), []
    labels = {line.strip(" :"): n for n, line in enumerate(lines) if line.startswith(".L_")}
    for end, line in enumerate(lines):
        if branch := re.search(r"BRA.*\((\.L_\w+)\)", line):
            loops.append("\n".join(lines[labels[branch[1]] : end]))
    loop = min((x for x in loops if instruction in x and "LDG" in x), key=len)
    return re.findall(r"\*/\s+(?:@!?U?P\d )?(\w+)", loop)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("3x3", gd.float16),
        *(pytest.param(x, gd.float16, marks=pytest.mark.sweep) for x in LAYERS if x != "3x3"),
        pytest.param("small images", gd.float32, marks=pytest.mark.sweep),
    ],
)
def test_the_loop_over_terms_has_no_division_and_no_spills(name, dtype):
    f, *shapes = LAYERS[name]
    source = plan_of(f, *shapes, dtype=dtype).kernels[-1].source
    cubin, log = nvidia.cubin(source, "sm_90")
    assert nvidia.spills(log) == 0
    loop = innermost_loop(nvidia.sass(cubin), "HMMA" if "convolution: mma" in source else "FFMA")
    assert not {"MUFU", "I2F", "CALL"} & set(loop)  # Integer division begins with these.
    if name == "3x3" and dtype == gd.float16:  # Each thread gathers 16 elements for 32 products.
        assert loop.count("HMMA") == 32
        assert {"LDGSTS", "LDSM"} <= set(loop)
        assert len(loop) < 300
