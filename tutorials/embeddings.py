"""Sentence embeddings with all-MiniLM-L6-v2, and a search by meaning on top of them."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import gpudsl as gd

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256


# --8<-- [start:encoder]
def encode(weights: dict[str, Any], tokens: Any, mask: Any, layers: int, heads: int) -> Any:
    """BERT, and then the mean over each sentence's tokens, scaled to length 1."""

    def dense(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return gd.nn.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"], eps=1e-12)

    def split(x: Any) -> Any:
        return x.reshape(*tokens.shape, heads, -1).transpose(0, 2, 1, 3)

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x = x + weights["embeddings.token_type_embeddings.weight"][0]
    x = x + weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = norm(x, "embeddings.LayerNorm")
    for at in (f"encoder.layer.{number}" for number in range(layers)):
        q, k, v = (split(dense(x, f"{at}.attention.self.{y}")) for y in ("query", "key", "value"))
        seen = gd.nn.attention(q, k, v, mask[:, None, None, :]).transpose(0, 2, 1, 3)
        x = x + dense(seen.reshape(x.shape), f"{at}.attention.output.dense")
        x = norm(x, f"{at}.attention.output.LayerNorm")
        wide = gd.nn.gelu(dense(x, f"{at}.intermediate.dense"))
        x = norm(x + dense(wide, f"{at}.output.dense"), f"{at}.output.LayerNorm")
    total = (x * mask[:, :, None]).sum(axis=1)
    return total / gd.sqrt((total * total).sum(axis=1, keepdims=True))


# --8<-- [end:encoder]
# --8<-- [start:embedder]
class Embedder:
    """`model` is a name on the Hugging Face hub, or a folder. Its weights stay on the device."""

    def __init__(self, model: str = MODEL, on: gd.Target | None = None) -> None:
        def file(name: str) -> str:
            return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

        config = json.loads(Path(file("config.json")).read_text())
        self.sizes = config["num_hidden_layers"], config["num_attention_heads"]
        self.width = config["hidden_size"]
        self.tokenizer = Tokenizer.from_file(file("tokenizer.json"))
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()
        self.weights = gd.run(gd.upload(load_file(file("model.safetensors"))), on).unwrap()
        self.encode = gd.jit(encode, on=on)

    def tokens(self, sentences: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Padded to the longest sentence, and which of them are not padding."""
        found = self.tokenizer.encode_batch(list(sentences))
        return np.int32([x.ids for x in found]), np.bool_([x.attention_mask for x in found])

    def __call__(self, sentences: Sequence[str], batch: int = 32) -> np.ndarray:
        """A row for each sentence. Those of like length share a batch."""
        rows = np.empty((len(sentences), self.width), np.float32)
        order = np.argsort([len(each) for each in sentences])
        for some in (order[at : at + batch] for at in range(0, len(order), batch)):
            tokens, mask = self.tokens([sentences[at] for at in some])
            rows[some] = self.encode(self.weights, tokens, mask, *self.sizes).unwrap()
        return rows


# --8<-- [end:embedder]
# --8<-- [start:search]
@gd.jit
def nearest(queries: Any, documents: Any, count: int) -> Any:
    """Each query's best documents: their cosines and their positions."""
    return gd.top_k(queries @ documents.T, count)


# --8<-- [end:search]

DOCUMENTS = [
    "Knead the dough for ten minutes, then leave it somewhere warm.",
    "A pinch of salt brings out the flavour of chocolate.",
    "The night train to Vienna leaves from platform nine.",
    "Window seats cost extra on most budget flights.",
    "The kernel ran out of memory, so the batch was halved.",
    "Adding an index made the query forty times faster.",
    "Foxes have been raiding the hen house again.",
    "The puppy will not stop chewing my shoes.",
]
QUERIES = [
    "How do I bake bread?",
    "Getting to Austria by rail",
    "My database is slow",
    "dog training",
]


def draw(cosines: np.ndarray, queries: Sequence[str], documents: Sequence[str], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2 + 0.3 * len(documents)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(cosines.T, cmap="Blues", vmin=0, aspect="auto"), label="cosine")
    axes.set_xticks(range(len(queries)), queries, rotation=25, ha="right", parse_math=False)
    axes.set_yticks(range(len(documents)), documents, parse_math=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument("--documents", type=Path, help="a text file, with one on each line")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--on", help="an interpreter")
    parser.add_argument("--output", help="a picture of the cosines to write")
    options = parser.parse_args()
    try:
        text = options.documents and options.documents.read_text("utf-8-sig", errors="replace")
        embed = Embedder(options.model, options.on)
    except Exception as error:  # The hub, the file system and each reader have errors of their own.
        raise SystemExit(f"cannot start: {error.__cause__ or error}") from None
    documents = DOCUMENTS if text is None else [x.strip() for x in text.split("\n") if x.strip()]
    queries, known = embed(options.queries), embed(documents)
    cosines, best = nearest(queries, known, min(2, len(documents))).unwrap()
    for query, scores, places in zip(options.queries, cosines, best, strict=True):
        print(
            query,
            *(f"  {x:.2f}  {documents[at]}" for x, at in zip(scores, places, strict=True)),
            sep="\n",
        )
    if options.output:
        draw(queries @ known.T, options.queries, documents, options.output)


if __name__ == "__main__":
    main()
