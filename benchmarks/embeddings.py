"""`python -m benchmarks.embeddings [size ...]`: MiniLM on `llvm`, beside torch and ONNX Runtime."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, first_call, parse, processes
from benchmarks.contenders import serve_requests
from benchmarks.harness import spawn

_TURN_SECONDS, _PAUSE_SECONDS = 0.4, 0.15
_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
_PEERS = {"torch": "torch", "onnxruntime": "onnxruntime", "torch.compile": "torch"}
_BATCHES = ["8x64", "1x12", "32x24", "16x128", "3x250"]  # Sentences by tokens.


def _inputs(size: str) -> tuple[np.ndarray, np.ndarray]:
    """Random tokens. Each sentence after the first is a little shorter, and padded."""
    batch, length = map(int, size.split("x"))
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


def _onnxruntime() -> Callable[..., Any]:
    """With its default options, which optimise the most. The model ends before the pooling."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download(_ONNX_MODEL, "onnx/model.onnx"))

    def encode(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        given = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
        (states,) = session.run(None, {name: x.astype(np.int64) for name, x in given.items()})
        total = np.einsum("bt,btw->bw", mask.astype(np.float32), states)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    return encode


_LIBRARIES = {
    "llvm": _gpudsl,
    "torch": partial(_torch, compiled=False),
    "onnxruntime": _onnxruntime,
    "torch.compile": partial(_torch, compiled=True),
}


def _serve(library: str, pipe: Connection) -> None:
    f = _LIBRARIES[library]()
    serve_requests(lambda size: partial(f, *_inputs(size)), pipe, first_call)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= 1e-4)


def _print_first_call_of_torch_compile(size: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder)
        pipe = spawn(_serve, "torch.compile", daemon=False)  # It starts processes of its own.
        pipe.send(size)
        _, seconds = pipe.recv()
        pipe.send(None)
    print(f"first call of torch.compile at {size}, cold: {seconds:.1f} s")


def main() -> None:
    options = parse("embeddings", __doc__, _BATCHES, _PEERS)
    timed = [library for library in begin(options.peers) if library != "torch.compile"]
    with processes(_serve, timed) as pipes:
        comparison = Comparison(pipes, _agree, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        speeds = comparison.print_table("sentences x tokens", options.names)
    ratios.record(options.ratios, ratios.MODELS, {f"minilm_{x}": y for x, y in speeds.items()})
    if "torch.compile" in options.peers:
        _print_first_call_of_torch_compile(options.names[0])


if __name__ == "__main__":
    main()
