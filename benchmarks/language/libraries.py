"""Greedy generation with each library. Neither stops at the token that ends an answer."""

from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.comparison import OURS, first_call
from benchmarks.contenders import serve_requests
from benchmarks.language import text

SLOTS, NEW_TOKENS = 1024, 96


@cache
def model(bits: int) -> Any:
    from tutorials import llama

    return llama.load(bits=bits, slots=SLOTS, on=OURS)


@cache
def generator(bits: int) -> Any:
    from tutorials import chat

    return chat.jitted(model(bits))._replace(end_token=-1)


def _gpudsl(prompts: np.ndarray) -> np.ndarray:
    """The tutorial's stream, which brings each token to the host."""
    import gpudsl as gd
    from tutorials.llama import Sampling

    stream = generator(32).tokens(prompts, Sampling()).take(NEW_TOKENS)
    return np.stack([result.unwrap() for result in gd.iterate(stream, OURS)], axis=1)


@cache
def _pretrained() -> Any:
    import torch
    import transformers

    from tutorials.llama import MODEL

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def _transformers(prompts: np.ndarray) -> np.ndarray:
    """A plain loop, which is faster than `generate`. Its cache holds only the tokens so far."""
    import torch

    tokens, past, found = torch.from_numpy(prompts).long(), None, []
    with torch.inference_mode():
        for _ in range(NEW_TOKENS):
            output = _pretrained()(tokens, cache=past, logits_to_keep=1)
            tokens, past = output.logits.argmax(-1), output.cache
            found.append(tokens[:, 0].numpy())
    return np.stack(found, axis=1)


def serve(library: str, pipe: Connection) -> None:
    """A workload's name is its batch and the length of its prompts, as in `4x32`."""

    def prepare(name: str) -> Callable[[], np.ndarray]:
        prompts = text.prompts(*map(int, name.split("x")))
        return partial(_gpudsl if library == OURS else _transformers, prompts)

    serve_requests(prepare, pipe, first_call)
