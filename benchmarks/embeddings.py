"""`python -m benchmarks.embeddings`: MiniLM on `llvm`, beside its reference in torch."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.contenders import serve_requests
from benchmarks.harness import CPU_ENVIRONMENT, print_header, print_row, spawn, time_round_robin

_BATCHES = ["8 x 64", "1 x 12", "32 x 24", "16 x 128", "3 x 250"]


def _inputs(size: str) -> tuple[np.ndarray, np.ndarray]:
    """Random tokens. Each sentence after the first is a little shorter, and padded."""
    batch, length = map(int, size.split(" x "))
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length), np.int32)
    return tokens, np.arange(length) < length - np.arange(batch)[:, None] % (length // 4)


def _gpudsl() -> Callable[..., Any]:
    from tutorials.embeddings import Embedder

    embed = Embedder(on="llvm")
    return lambda *xs: embed.encode(embed.weights, *xs, *embed.sizes).unwrap()


def _torch(*, compiled: bool) -> Callable[..., Any]:
    import torch
    import transformers

    from tutorials.embeddings import MODEL

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False).eval()

    def encode(tokens: Any, mask: Any) -> Any:
        total = (model(tokens, attention_mask=mask).last_hidden_state * mask[:, :, None]).sum(1)
        return torch.nn.functional.normalize(total)

    f = torch.compile(encode, dynamic=False) if compiled else encode
    return lambda *xs: f(*map(torch.from_numpy, xs)).numpy()


def _serve(library: str, pipe: Connection) -> None:
    """Loads the model, sends the time of the first call, which compiles, and then serves."""
    f = _gpudsl() if library == "llvm" else _torch(compiled=library == "torch.compile")
    start = time.perf_counter()
    f(*_inputs(_BATCHES[0]))
    pipe.send(time.perf_counter() - start)
    with contextlib.suppress(EOFError):
        serve_requests(lambda size: partial(f, *_inputs(size)), pipe)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CPU_ENVIRONMENT, GPUDSL_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
        pipes, first = {}, {}
        for library in ("llvm", "torch", "torch.compile"):
            pipes[library] = spawn(_serve, library, daemon=False)
            first[library] = pipes[library].recv()
        pipes.pop("torch.compile").close()
        print_header("sentences x tokens", "llvm ms", "torch ms", "speed / torch", "largest error")
        for size in _BATCHES:
            for pipe in pipes.values():
                pipe.send(size)
            error = np.abs(pipes["llvm"].recv() - pipes["torch"].recv()).max()
            if not error <= 1e-4:
                raise SystemExit(f"the embeddings of {size} differ by {error}")
            ours, theirs = time_round_robin(pipes, 7, 0.2, 0.15).values()
            print_row(
                size,
                f"{1e3 * ours:.1f}",
                f"{1e3 * theirs:.1f}",
                f"{theirs / ours:.2f}",
                f"{error:.0e}",
            )
        for pipe in pipes.values():
            pipe.close()
    ours, theirs = first["llvm"], first["torch.compile"]
    print(
        f"\nfirst call, cold: llvm {ours:.2f} s, torch.compile {theirs:.1f} s, {ours / theirs:.3f}"
    )


if __name__ == "__main__":
    main()
