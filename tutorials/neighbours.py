"""The words nearest to a word, from a table of vectors that is ten times the memory limit."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.progress import Progress
from safetensors import safe_open
from tokenizers import Tokenizer

import gpudsl as gd
from gpudsl.interpreters import LLVM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TABLE = "embeddings.word_embeddings.weight"
AHEAD = 2


# --8<-- [start:chunks]
def chunks(read: Callable[[slice], np.ndarray], length: int, rows: int) -> gd.Stream[Any]:
    """So many rows at a time on the device, each with the position of its first."""

    def load(start: int) -> gd.GPU[Any]:
        part = read(slice(start, min(start + rows, length)))
        return gd.upload({"rows": part, "start": np.int64(start)}).retry(2, only=gd.TransferFailed)

    return gd.Stream.of(range(0, length, rows)).through(load).prefetch(AHEAD)


# --8<-- [end:chunks]
# --8<-- [start:search]
def unit(x: Any) -> Any:
    return x / gd.sqrt((x * x).sum(axis=-1, keepdims=True))


@gd.jit
def merge(best: Any, chunk: Any, queries: Any) -> Any:
    """The highest cosines and their rows, of those so far and those of one more chunk."""
    cosines = unit(queries) @ unit(chunk["rows"]).T
    rows = gd.broadcast_to(chunk["start"] + gd.arange(cosines.shape[1]), cosines.shape)
    cosines, rows = gd.concat([best[0], cosines], axis=1), gd.concat([best[1], rows], axis=1)
    highest, places = gd.top_k(gd.where(gd.isnan(cosines), -np.inf, cosines), best[0].shape[1])
    return highest, gd.take_along_axis(rows, places, axis=1)


def search(table: gd.Stream[Any], queries: np.ndarray, count: int) -> gd.GPU[Any]:
    shape = len(queries), count
    nothing = np.full(shape, -np.inf, queries.dtype), np.full(shape, -1)
    best = table.fold(lambda best, chunk: merge.program(best, chunk, queries), nothing)
    return best.flat_map(gd.download)


# --8<-- [end:search]
# --8<-- [start:progress]
def with_progress(table: gd.Stream[Any], length: int, use: Callable[..., gd.GPU[Any]]) -> Any:
    """`use(table)`, under a bar that is taken down however the run ends."""

    def start() -> Progress:
        (bar := Progress(console=Console(stderr=True))).add_task("searching", total=length)
        bar.start()
        return bar

    def counted(bar: Progress) -> gd.Stream[Any]:
        return table.map(lambda chunk: bar.advance(bar.task_ids[0], len(chunk["rows"])) or chunk)

    return gd.bracket(
        gd.defer(start), lambda bar: use(counted(bar)), lambda bar: gd.defer(bar.stop)
    )


# --8<-- [end:progress]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=["violin", "paris", "seven"])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--limit", type=int, default=4_500_000, help="of memory, in bytes")
    options = parser.parse_args()

    def file(name: str) -> str:
        folder = Path(options.model)
        return str(folder / name) if folder.is_dir() else hf_hub_download(options.model, name)

    try:
        tokenizer = Tokenizer.from_file(file("tokenizer.json"))
        table = safe_open(file("model.safetensors"), "numpy").get_slice(TABLE)
        on = LLVM(memory_limit=options.limit)
    except Exception as error:  # The hub, the file system and each reader have errors of their own.
        raise SystemExit(f"cannot start: {error.__cause__ or error}") from None
    ids = [tokenizer.token_to_id(word.lower()) for word in options.words]
    if None in ids:
        raise SystemExit(f"{options.words[ids.index(None)]!r} is not in the model's vocabulary")
    queries, (length, _) = np.concatenate([table[at : at + 1] for at in ids]), table.get_shape()
    # The chunks ahead and the one in use, and as much again for the work.
    rows = max(1, options.limit // (2 * (AHEAD + 1) * queries[0].nbytes))
    stream = chunks(table.__getitem__, length, rows)
    match gd.run(with_progress(stream, length, lambda x: search(x, queries, 6)), on):
        case gd.GPUSuccess((_, found)):
            print(f"{length * queries[0].nbytes:,} bytes searched within {options.limit:,}")
            for word, (_, *others) in zip(options.words, found, strict=True):
                print(f"{word}:", *map(tokenizer.id_to_token, others))
        case gd.GPUFailed(error):
            raise SystemExit(f"the search failed: {error.message}")


if __name__ == "__main__":
    main()
