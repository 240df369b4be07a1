"""A Llama-style language model, such as SmolLM2, with a cache of keys and values."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 of the model's file.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import gpudsl as gd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


# --8<-- [start:model]
class Llama:
    """`weights` and `config` are as in the model's files. A cache has room for `slots` tokens."""

    def __init__(self, weights: dict[str, Any], config: dict[str, Any], slots: int) -> None:
        self.weights, self.config, self.slots = weights, config, slots
        self.depth = (
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        )

    def dense(self, x: Any, name: str) -> Any:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x: Any, name: str) -> Any:
        return gd.nn.rms_norm(x, self.weights[f"{name}.weight"], eps=self.config["rms_norm_eps"])

    @gd.scope("attention")
    def attend(self, x: Any, at: str, cache: Any, position: Any) -> tuple[Any, Any]:
        batch, length, _ = x.shape
        heads = (self.dense(x, f"{at}.{name}_proj") for name in "qkv")
        q, k, v = (y.reshape(batch, length, -1, self.depth).swapaxes(1, 2) for y in heads)
        positions = position + gd.arange(length)
        q, k = (gd.nn.rope(y, positions, base=self.config["rope_theta"]) for y in (q, k))
        keys = gd.dynamic_update_slice(cache[0], k, position, axis=2)
        values = gd.dynamic_update_slice(cache[1], v, position, axis=2)
        seen = gd.nn.attention(q, keys, values, causal=True, offset=position)
        seen = seen.swapaxes(1, 2).reshape(batch, length, -1)
        return self.dense(seen, f"{at}.o_proj"), (keys, values)

    @gd.scope("mlp")
    def mlp(self, x: Any, at: str) -> Any:
        gate = gd.nn.silu(self.dense(x, f"{at}.gate_proj"))
        return self.dense(gate * self.dense(x, f"{at}.up_proj"), f"{at}.down_proj")

    def states(self, tokens: Any, caches: Any, position: Any) -> tuple[Any, Any]:
        """For `(batch, length)` tokens from `position` on: their states, and the new caches."""
        x, updated = self.weights["model.embed_tokens.weight"][tokens], []
        for number, cache in enumerate(caches):
            with gd.scope(f"layer {number}"):
                at = f"model.layers.{number}"
                y = self.norm(x, f"{at}.input_layernorm")
                y, cache = self.attend(y, f"{at}.self_attn", cache, position)
                x += y
                x += self.mlp(self.norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp")
                updated.append(cache)
        return x, updated

    @gd.scope("logits")
    def logits(self, states: Any) -> Any:
        name = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self.dense(self.norm(states, "model.norm"), name)

    def caches(self, batch: Any, make: Any = gd.zeros) -> list[tuple[Any, Any]]:
        """The keys and the values of each layer, when empty."""
        empty = make(
            (batch, self.config["num_key_value_heads"], self.slots, self.depth), gd.float32
        )
        return [(empty, empty)] * self.config["num_hidden_layers"]

    # --8<-- [end:model]
    # --8<-- [start:steps]
    def prefill(self, prompts: Any) -> tuple[Any, Any]:
        """The logits of the token that follows each prompt, and caches that hold the prompts."""
        states, caches = self.states(prompts, self.caches(len(prompts)), 0)
        return self.logits(states[:, -1]), caches

    def decode(self, tokens: Any, caches: Any, position: Any, sampling: Any) -> tuple[Any, Any]:
        """The tokens that follow those at `position`, and the caches with those added."""
        states, caches = self.states(tokens, caches, position)
        return choose(self.logits(states[:, -1]), position + 1, sampling), caches


class Sampling(NamedTuple):
    """A temperature of 0 is greedy. These are run-time arguments, so any values share one plan."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: np.int64 = np.int64(0)


@gd.scope("sampling")
def choose(logits: Any, position: Any, sampling: Sampling) -> Any:
    """The likeliest token, or one drawn from the fewest whose chances add up to `top_p`."""
    temperature, top_p, seed = sampling

    def draw() -> Any:
        scaled = (logits - logits.max(axis=-1, keepdims=True)) / temperature
        ranked = gd.sort(scaled, descending=True)
        chances = gd.nn.softmax(ranked)
        is_kept = gd.cumsum(chances, axis=-1) - chances < top_p
        least = gd.where(is_kept, ranked, 0).min(axis=-1, keepdims=True)
        key = gd.random.fold_in(gd.random.key(seed), position)
        return gd.random.categorical(key, gd.where(scaled < least, -np.inf, scaled))

    chosen = gd.cond(temperature > 0, draw, lambda: logits.argmax(axis=-1))
    return chosen[:, None].astype(gd.int32)


# --8<-- [end:steps]
def model_file(model: str, name: str) -> Path:
    """A file of a folder, or of a model on the Hugging Face hub."""
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def read_config(model: str) -> dict[str, Any]:
    """The model's settings. Raises `ValueError` for those that `Llama` would get wrong."""
    config = json.loads(model_file(model, "config.json").read_text("utf-8-sig"))
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    config = {"rope_theta": rope.get("rope_theta", 1e4), "tie_word_embeddings": False} | config
    expected = {"model_type": "llama", "hidden_act": "silu", "rope_type": "default"}
    expected |= {"type": "default", "attention_bias": False, "mlp_bias": False}
    for name, value in expected.items():
        if (found := (config | rope).get(name, value)) != value:
            raise ValueError(f"this model's {name} is {found!r}, and only {value!r} is supported")
    return config


# --8<-- [start:load]
def load(
    model: str = MODEL, bits: int = 32, slots: int = 1024, on: gd.Target | None = None
) -> Llama:
    """The model with resident weights: in float32, or its matrices with 8 or 4 `bits`."""

    def prepared(weights: Any) -> Any:
        wide = weights.astype(gd.float32)
        return gd.nn.quantize(wide, bits) if wide.ndim == 2 and bits < 32 else wide

    config, prepare = read_config(model), gd.jit(prepared, on=on)
    stored = load_file(model_file(model, "model.safetensors"))
    weights = {name: gd.run(prepare.program(x), on).unwrap() for name, x in stored.items()}
    return Llama(weights, config, slots)


# --8<-- [end:load]
