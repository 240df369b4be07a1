"""The prompts: the opening of Charles Darwin's *On the Origin of Species* (1859, public domain)."""

from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tutorials import llama


@cache
def tokens() -> np.ndarray:
    """Those of its first three paragraphs."""
    tokenizer = Tokenizer.from_file(str(llama.model_file(llama.MODEL, "tokenizer.json")))
    return np.int32(tokenizer.encode(Path(__file__).with_name("origin.txt").read_text("utf-8")).ids)


def prompts(batch: int, length: int) -> np.ndarray:
    """Passages that follow each other, and start again at the end of the text."""
    return np.resize(tokens(), (batch, length))
