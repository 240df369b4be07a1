"""Answers a question with SmolLM2, token by token: from the model's files, or from one bundle."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from returns.primitives.exceptions import UnwrapFailedError
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import gpudsl as gd
from tutorials import llama
from tutorials.llama import Sampling

TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


# --8<-- [start:stream]
class Generator(NamedTuple):
    """The first three are `jit` functions, or the entries of a bundle."""

    prefill: Any
    choose: Any
    decode: Any
    slots: int
    end_token: int

    def tokens(self, prompts: np.ndarray, sampling: Sampling) -> gd.Stream[np.ndarray]:
        """The next token of each prompt, until all have ended or the cache is full."""

        @gd.do
        def step(state: Any) -> gd.Do[Any]:
            tokens, caches, filled, ended = state
            if caches is None:
                logits, caches = yield from self.prefill.program(prompts)
                tokens = yield from self.choose.program(logits, filled, sampling)
            elif filled < self.slots and not ended.all():
                tokens, caches = yield from self.decode.program(tokens, caches, filled, sampling)
                filled += 1
            else:
                return None
            found = np.where(ended, self.end_token, (yield from gd.download(tokens))[:, 0])
            return found, (tokens, caches, filled, found == self.end_token)

        batch, length = prompts.shape
        return gd.Stream.unfold((None, None, np.int32(length), np.zeros(batch, bool)), step)


# --8<-- [end:stream]
def jitted(model: llama.Llama) -> Generator:
    """Traces and plans each length of prompt as it comes."""
    functions = (gd.jit(f) for f in (model.prefill, llama.choose, model.decode))
    return Generator(*functions, model.slots, int(np.ravel(model.config["eos_token_id"])[-1]))


# --8<-- [start:bundle]
def build(
    model: llama.Llama, tokenizer: Tokenizer, longest: int, batches: list[int], target: str
) -> gd.GPUResult[gd.Bundle]:
    """One file with the weights, the tokenizer, and the code for prompts up to `longest`."""
    batch, length = gd.Dim("batch", batches), gd.Dim("length", range(1, longest + 1))
    prompts, token = gd.Spec((batch, length), gd.int32), gd.Spec((batch, 1), gd.int32)
    logits = gd.Spec((batch, model.config["vocab_size"]), gd.float32)
    vocabulary = np.frombuffer(tokenizer.to_str().encode(), np.uint8)
    return gd.build(
        gd.Entry(model.prefill, prompts),
        gd.Entry(llama.choose, logits, np.int32(0), Sampling()),
        gd.Entry(model.decode, token, model.caches(batch, gd.Spec), np.int32(0), Sampling()),
        gd.Entry(lambda: (vocabulary, *jitted(model)[3:]), name="settings"),
        target=target,
    )


def from_bundle(path: Path, on: gd.Target | None = None) -> tuple[Generator, Tokenizer]:
    bundle = gd.load(path, on).unwrap()
    vocabulary, *settings = bundle["settings"]().unwrap()
    functions = (bundle[name] for name in ("prefill", "choose", "decode"))
    return Generator(*functions, *settings), Tokenizer.from_buffer(vocabulary.tobytes())


# --8<-- [end:bundle]
def prompt_of(question: str, tokenizer: Tokenizer) -> np.ndarray:
    """A batch of one."""
    return np.int32([tokenizer.encode(TEMPLATE.format(question)).ids])


def words(stream: gd.Stream[np.ndarray], tokenizer: Tokenizer, on: Any) -> Iterator[str]:
    """The text of the first answer, as it comes. A character may take several tokens."""
    decoder = DecodeStream(skip_special_tokens=True)
    with gd.iterate(stream, on) as results:
        for result in results:
            yield decoder.step(tokenizer, int(result.unwrap()[0])) or ""


def run(options: argparse.Namespace) -> None:
    if options.bundle:
        generator, tokenizer = from_bundle(options.bundle, options.on)
    else:
        model = llama.load(options.model, options.bits, options.slots, options.on)
        tokenizer = Tokenizer.from_file(str(llama.model_file(options.model, "tokenizer.json")))
        if options.build:
            bundle = build(model, tokenizer, options.longest, options.batch, options.on or "llvm")
            bundle.unwrap().save(options.build).unwrap()
            print(f"wrote {options.build}: {options.build.stat().st_size:,} bytes")
            return
        generator = jitted(model)
    sampling = Sampling(options.temperature, options.top_p, np.int64(options.seed))
    prompt = prompt_of(options.question, tokenizer)
    if prompt.size > generator.slots:
        raise ValueError(f"the prompt has {prompt.size} tokens, and --slots is {generator.slots}")
    stream = generator.tokens(prompt, sampling).take(options.most)
    for text in words(stream, tokenizer, options.on):
        print(text, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--most", type=int, default=200, help="tokens of the answer")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--on", help="an interpreter")
    parser.add_argument("--model", default=llama.MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--bits", type=int, choices=[32, 8, 4], default=32, help="of a weight")
    parser.add_argument("--slots", type=int, default=1024, help="tokens of a prompt and its answer")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--build", type=Path, help="a bundle to write, in place of an answer")
    files.add_argument("--bundle", type=Path, help="a bundle to run, in place of --model")
    parser.add_argument("--longest", type=int, default=64, help="tokens of a bundle's prompts")
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="a bundle's batch sizes")
    options = parser.parse_args()
    if not (options.temperature >= 0 and 0 < options.top_p <= 1):
        parser.error("--temperature must be 0 or more, and --top-p above 0 and at most 1")
    try:
        run(options)
    except Exception as error:  # The hub, the file system and each reader have errors of their own.
        cause = error.__cause__ if isinstance(error, UnwrapFailedError) else error
        raise SystemExit(f"{type(cause).__name__}: {cause}") from None


if __name__ == "__main__":
    main()
