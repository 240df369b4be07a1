"""The language model's tutorial: a small random model on every device, and the pretrained one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import gpudsl as gd
from gpudsl.interpreters import LLVM
from gpudsl.testing import Recording
from gpudsl.testing.conformance.subject import value
from tests.tools import require
from tutorials import chat, llama
from tutorials.llama import Sampling

ROOT = Path(__file__).parents[1]
CONFIG = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "rms_norm_eps": 1e-5,
    "vocab_size": 100,
    "eos_token_id": 99,
}
PROMPTS = np.int32([[5, 17, 80, 3, 3, 41, 9, 60, 2], [7, 7, 7, 7, 12, 90, 33, 1, 0]])


def command(*arguments, before=""):
    script = f"{before}\nfrom tutorials.chat import main\nmain()"
    line = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, cwd=ROOT)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The folder of a model with random weights, whose words are `w0` to `w99`."""
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    shapes = {"model.embed_tokens": (100, 64), "lm_head": (100, 64), "model.norm": (64,)}
    layer = {f"self_attn.{x}_proj": (64 if x in "qo" else 32, 64) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (128, 64), "mlp.up_proj": (128, 64), "mlp.down_proj": (64, 128)}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes |= {f"model.layers.{n}.{name}": x for n in range(3) for name, x in layer.items()}
    weights = {f"{x}.weight": random.normal(len(y) == 1, 0.2, y) for x, y in shapes.items()}
    save_file({k: x.astype(gd.bfloat16) for k, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(100)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def answers(generator, on, count, sampling=None, prompts=PROMPTS):
    stream = generator.tokens(prompts, sampling or Sampling()).take(count)
    return np.stack(value(gd.run(stream.collect(), on)), axis=1)


def logits_of_each_step(folder, on, bits):
    """Those of a prompt and of three more tokens, by way of the caches."""
    model = llama.load(folder, bits, 300, on)

    def step(*arguments):
        states, caches = model.states(*arguments)
        return model.logits(states[:, -1]), caches

    found, decode = [value(gd.run(gd.jit(model.prefill).program(PROMPTS), on))], gd.jit(step)
    for position in (9, 10, 11):
        program = decode.program(PROMPTS[:, position - 9, None], found[-1][1], np.int32(position))
        found.append(value(gd.run(program, on)))
    return np.stack(value(gd.run(gd.download([logits for logits, _ in found]), on)), axis=1)


def test_the_caches_give_the_logits_of_the_whole_text(small):
    model, text = llama.load(small, slots=12, on="cpu"), np.hstack([PROMPTS, PROMPTS[:, :3]])
    whole = gd.jit(lambda x: model.logits(model.states(x, model.caches(2), 0)[0]), on="cpu")
    expected = value(whole(text))[:, 8:]
    np.testing.assert_allclose(logits_of_each_step(small, "cpu", 32), expected, atol=1e-4)


@pytest.mark.parametrize("bits", [32, pytest.param(4, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "interpreter",
    [
        "llvm",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in ("cuda-sim", "metal-sim", "opencl")),
    ],
    indirect=True,
)
def test_a_small_model_agrees_with_the_oracle(small, interpreter, bits):
    got, expected = (logits_of_each_step(small, on, bits) for on in (interpreter, "cpu"))
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("interpreter", ["cuda-sim", "metal-sim", "opencl", "jax"], indirect=True)
def test_each_device_streams_the_same_tokens(small, interpreter):
    ours, oracle = (chat.jitted(llama.load(small, slots=40, on=x)) for x in (interpreter, "cpu"))
    for sampling in (Sampling(), Sampling(0.8, 0.9, np.int64(3))):
        expected = answers(oracle, "cpu", 5, sampling)
        np.testing.assert_array_equal(answers(ours, interpreter, 5, sampling), expected)


def test_a_token_is_one_call_that_copies_no_cache(small):
    session = value(gd.run(gd.open_session(LLVM(float64=False))))
    generator = chat.jitted(llama.load(small, slots=4096, on=session))
    found = gd.profile(generator.tokens(PROMPTS, Sampling()).take(6).collect(), session)
    assert len(value(found.result)) == 6
    kernels = [x for x in found.spans if x.kind == "kernel"]
    heads = [x for x in kernels if x.name.startswith("[2, 100]") and "sum[64]" in x.name]
    assert len(heads) == 6
    steps = kernels[kernels.index(heads[0]) :]
    cache_bytes = 2 * 2 * 4096 * 16 * 4
    assert {x.name for x in steps if x.nbytes >= cache_bytes and "attend" not in x.name} == set()
    assert (
        sum(x.nbytes for x in found.spans if x.kind in ("upload", "download")) < cache_bytes / 1000
    )
    assert {"sampling", "logits", "layer 2/attention", "layer 0/mlp"} <= set(found.by_scope())


def test_a_stream_ends_with_its_answers_or_its_cache(small):
    generator = chat.jitted(llama.load(small, slots=14, on="cpu"))
    every = answers(generator, "cpu", 99)
    assert every.shape == (2, 14 - 9 + 1)
    end = every[0, 2]
    assert end not in [*every[0, :2], *every[1]]
    ended = answers(generator._replace(end_token=end), "cpu", 99)
    np.testing.assert_array_equal(ended, [[*every[0, :2], *[end] * 4], every[1]])
    assert answers(generator._replace(end_token=end), "cpu", 99, prompts=PROMPTS[:1]).size == 3
    too_long = generator.tokens(np.tile(PROMPTS, 2), Sampling()).drain()
    assert isinstance(gd.run(too_long, "cpu").failure(), gd.InvalidShape)


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    chances = np.float32([0.05, 0.4, 0.1, 0.3, 0.15])
    logits, choose = np.tile(np.log(chances), (4000, 1)), gd.jit(llama.choose, on="llvm")
    for temperature, top_p, expected in [
        (1.0, 1.0, chances),
        (1.0, 0.75, np.array([0, 0.4, 0, 0.3, 0.15]) / 0.85),
        (1.0, 1e-9, [0, 1, 0, 0, 0]),
        (0.5, 1.0, chances**2 / (chances**2).sum()),
        (1e-30, 1.0, [0, 1, 0, 0, 0]),
        (0.0, 1.0, [0, 1, 0, 0, 0]),
    ]:
        drawn = value(choose(logits, np.int32(7), Sampling(temperature, top_p)))
        shares = np.bincount(drawn[:, 0], minlength=5) / 4000
        np.testing.assert_allclose(shares, expected, atol=0.03)
        np.testing.assert_array_equal(shares == 0, np.equal(expected, 0))


NO_COMPILER = """
from gpudsl.compiler import pipeline
from gpudsl.interpreters.llvm import native
from gpudsl.tracing import trace
pipeline.lower = native.object_code = trace.call_traced = None
"""


@pytest.mark.sweep
def test_a_new_process_answers_from_the_bundle_with_no_tracing_and_no_compiling(small, tmp_path):
    file, model = tmp_path / "model.gpudsl", ["--model", small, "--slots", 4096, "--bits", 8]
    built = command(*model, "--build", file, "--longest", 9, "--batch", 1, 2)
    assert built.stdout.startswith("wrote"), built.stderr
    for question in ("w5", "w5 w17 w80 w3 w41 w9 w60"):
        asked = [question, "--most", 8, "--temperature", 0.7]
        done = command(*asked, "--bundle", file, before=NO_COMPILER)
        assert (done.stdout, len(done.stdout.split())) == (command(*asked, *model).stdout, 8)
    done = command("w5 " * 9, "--bundle", file)
    assert "InvalidShape" in done.stderr
    assert "length in 1..9" in done.stderr
    generator, _ = chat.from_bundle(file, on := Recording("llvm"))
    expected = answers(chat.jitted(llama.load(small, 8, on="cpu")), "cpu", 4)
    np.testing.assert_array_equal(answers(generator, on, 4), expected)


def test_the_command_names_a_prompt_that_is_longer_than_the_cache(small):
    done = command("w5 " * 9, "--model", small, "--slots", 5)
    assert (done.returncode, done.stdout) == (1, "")
    assert "tokens, and --slots is 5" in done.stderr


def test_a_model_that_would_be_wrong_is_refused(tmp_path):
    for change, words in [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ({"attention_bias": True}, "attention_bias"),
    ]:
        (tmp_path / "config.json").write_text("\ufeff" + json.dumps(CONFIG | change), "utf-8")
        with pytest.raises(ValueError, match=words):
            llama.load(str(tmp_path))


@pytest.fixture(scope="module")
def tokenizer():
    try:
        llama.model_file(llama.MODEL, "model.safetensors")
        return Tokenizer.from_file(str(llama.model_file(llama.MODEL, "tokenizer.json")))
    except OSError as error:
        require(False, f"{llama.MODEL} cannot be downloaded: {error}")


@pytest.mark.sweep
def test_the_greedy_tokens_are_those_of_transformers(tokenizer):
    generator = chat.jitted(llama.load(on="llvm"))
    reference = json.loads((ROOT / "tests/smollm2.json").read_text())["answers"]
    for question, expected in reference.items():
        prompt = chat.prompt_of(question, tokenizer)
        assert answers(generator, "llvm", 48, prompts=prompt).tolist() == [expected]
    text = "".join(chat.words(generator.tokens(prompt, Sampling()).take(48), tokenizer, "llvm"))
    assert text == tokenizer.decode(expected)


@pytest.mark.sweep
def test_the_command_answers_with_quantised_weights(tokenizer):
    done = command("What is the capital of France?", "--bits", 4, "--most", 20)
    assert "Paris" in done.stdout, done.stderr
