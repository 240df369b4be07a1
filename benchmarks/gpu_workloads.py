"""The workloads at sizes that fill a large GPU, and how to check results that large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import gpu_functions, namespaces, other_workloads
from benchmarks import workloads as w

COPY = "copy"
# A float64 reference for every row would take the host far longer than all the timing.
_ROWS_PER_CHECKED_ROW = 64
_CHECKED_ELEMENTS = 1 << 20  # A larger result is sampled, since it has to go through a pipe.


class Case(NamedTuple):
    """A workload for a GPU.

    Attributes:
        memory_bound: Whether it should take only the time to read its inputs and write its result.
        batched: How many of its first inputs have one row for each row of the result. If any do,
            only some rows are checked.
        round_trip: Whether each call uploads its inputs and downloads its result.
    """

    workload: w.Workload
    memory_bound: bool = False
    batched: int = 0
    round_trip: bool = False

    def sample(self, result: np.ndarray) -> np.ndarray:
        """The elements of a whole result that are checked."""
        return _thinned(result[self._rows()] if self.batched else result)

    def reference(self) -> np.ndarray:
        """The same elements, from NumPy in float64."""
        function, inputs = self.workload.function, self.workload.inputs()
        if function is w.gravity:  # Its first input is batched, and is also needed whole.
            function, inputs = w.acceleration, [inputs[0], *inputs]
        inputs[: self.batched] = [x[self._rows()] for x in inputs[: self.batched]]
        return _thinned(np.asarray(function(namespaces.of_numpy(), *map(w.widened, inputs))))

    def _rows(self) -> np.ndarray:
        count = self.workload.shapes[0][0]
        return _positions(count, 8 + count // _ROWS_PER_CHECKED_ROW)


def _positions(length: int, count: int) -> np.ndarray:
    """Both ends of an axis, and about `count` random positions between them."""
    return np.unique(np.r_[0, np.random.default_rng(0).integers(length, size=count), length - 1])


def _thinned(x: np.ndarray) -> np.ndarray:
    return x if x.size <= _CHECKED_ELEMENTS else x.flat[_positions(x.size, _CHECKED_ELEMENTS)]


def _sizer(scale: float) -> Callable[..., int]:
    def sized(full: int, axes: float = 1) -> int:
        """The length of one of `axes` axes that shrink together, as a multiple of 8."""
        return max(8, round(full * scale ** (1 / axes) / 8) * 8)

    return sized


def _case(
    f: Callable[..., Any],
    *shapes: tuple[int, ...],
    dtype: str = "float32",
    integers: dict[int, int] | None = None,
    integer_dtype: str = "int32",
    **options: Any,
) -> Case:
    workload = w.Workload(f, list(shapes), dtype, integers or {}, integer_dtype=integer_dtype)
    return Case(workload, **options)


def cases(scale: float = 1.0) -> dict[str, Case]:
    """Those of `workloads.py`. At a `scale` of 1, a memory-bound one moves about 1 GiB."""
    sized = _sizer(scale)
    half = sized(1 << 27)
    rows, columns, side = sized(1 << 15, 2), sized(1 << 12, 2), sized(11584, 2)
    bodies, cube, length = sized(1 << 14, 2), sized(8192, 3), sized(2048, 3)
    batch, width, hidden = sized(1 << 15, 3), sized(1024, 3), sized(4096, 3)
    layers = (width, hidden), (hidden,), (hidden, width), (width,)
    norm = (rows, columns), (columns,), (columns,)
    return {
        COPY: _case(gpu_functions.copy, (half,), memory_bound=True, batched=1),
        "running_sum": _case(w.running_sum, (half,), memory_bound=True),
        "multiply": _case(w.multiply, *[(sized(3 << 25),)] * 2, memory_bound=True, batched=2),
        "gelu": _case(w.gelu, (half,), memory_bound=True, batched=1),
        "haversine": _case(w.haversine, *[(half // 8,)] * 4, dtype="float64", batched=4),
        "total": _case(w.total, (2 * half,), memory_bound=True),
        "column_norms": _case(w.column_norms, (2 * rows, columns), memory_bound=True),
        "softmax": _case(w.softmax, (rows, columns), memory_bound=True, batched=1),
        "layer_norm": _case(w.layer_norm, *norm, memory_bound=True, batched=1),
        "symmetrize": _case(w.symmetrize, (side, side), memory_bound=True),
        "blur": _case(w.blur, (side, side), memory_bound=True),
        "nearest_centre": _case(w.nearest_centre, (sized(1 << 20), 16), (64, 16), batched=1),
        "gravity": _case(w.gravity, (bodies, 3), (bodies,), batched=1),
        "matmul": _case(w.matmul, *[(cube, cube)] * 2, batched=1),
        "matmul_float16": _case(w.matmul, *[(cube, cube)] * 2, dtype="float16", batched=1),
        "mlp": _case(w.mlp, (batch, width), *layers, batched=1),
        "attention": _case(w.attention, *[(sized(64, 3), length, 64)] * 3, batched=3),
    }


def all_cases(scale: float = 1.0) -> dict[str, Case]:
    """`cases`, after small calls, many launches, sorts, indexing, and the layers of networks."""
    sized, usual, o, g = _sizer(scale), cases(scale), other_workloads, gpu_functions
    keys, bins, words = sized(1 << 24), sized(1 << 16), sized(1 << 18)
    side, channels = sized(56, 5), sized(128, 5)
    images = (
        (max(2, round(64 * scale ** (1 / 5))), channels, side, side),
        (channels, channels, 3, 3),
    )
    heads = [(sized(64, 3), sized(2048, 3), 64)] * 3
    rows, long_rows = (sized(1 << 15, 2), sized(1 << 12, 2)), (sized(4096, 2), sized(1 << 15, 2))
    cache, memory = (sized(32, 3), sized(4096, 3), 128), (sized(32, 3), sized(1 << 16, 1.5), 64)
    square, cube = (sized(256, 2),) * 2, sized(8192, 3)
    return {
        COPY: usual[COPY],
        "small_multiply": _case(w.multiply, (1024,), (1024,)),
        "small_mlp": _case(w.mlp, (1, 64), (64, 128), (128,), (128, 64), (64,)),
        "small_round_trip": _case(w.multiply, (1024,), (1024,), round_trip=True),
        "many_launches": _case(g.sinkhorn_unrolled, square),
        "loop": _case(g.sinkhorn_loop, square),
        "running_sum_rows": _case(g.running_sum_rows, rows, memory_bound=True, batched=1),
        "top_k": _case(g.top_k, (max(2 * g.TOP, sized(1 << 17, 2)),)),
        "sort": _case(o.sort, (keys,)),
        "sort_rows": _case(o.sort, (sized(1 << 14, 2), sized(1024, 2)), batched=1),
        "segment_sum": _case(o.segment_sum, (bins,), (keys,), (keys,), integers={1: bins}),
        "histogram": _case(o.segment_sum, (256,), (keys,), (keys,), integers={1: 256}),
        "histogram_integers": _case(g.bincount, (keys,), integers={0: g.BINS}),
        "cache_update": _case(
            g.cache_update,
            cache,
            cache[::2],
            (),
            dtype="float16",
            integers={2: cache[1]},
            batched=2,
        ),
        "embedding_bag": _case(o.embedding_bag, (words, 128), (bins, 16), integers={1: words}),
        "convolution": _case(o.convolution, *images, batched=1),
        "convolution_float16": _case(o.convolution, *images, dtype="float16", batched=1),
        "softmax_long": _case(g.library_softmax, long_rows, memory_bound=True, batched=1),
        "attention_float16": _case(g.library_attention, *heads, dtype="float16", batched=3),
        "attention_causal": _case(g.causal_attention, *heads, dtype="float16", batched=3),
        "attention_one_query": _case(
            g.library_attention,
            *[(memory[0], 1, 64), memory, memory],
            dtype="float16",
            memory_bound=True,
            batched=3,
        ),
        "matmul_quantised": _case(
            g.quantised_matmul,
            *[(cube // 2, cube), (cube, cube), (cube,)],
            dtype="float16",
            integers={1: g.LEVELS},
            integer_dtype="int8",
            batched=1,
        ),
    } | usual
