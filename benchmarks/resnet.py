"""`python -m benchmarks.resnet [name ...]`: pretrained ResNets, beside torch in `channels_last`."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import gpudsl as gd
from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, first_call, parse, processes
from benchmarks.contenders import serve_requests
from benchmarks.harness import matches

_TURN_SECONDS, _PAUSE_SECONDS = 0.5, 0.15
_EPSILON = 1e-5
_CASES = {
    f"{model}_batch_{batch}": (f"timm/{model}.a1_in1k", batch)
    for model in ("resnet18", "resnet50")
    for batch in (1, 8)
}


def resnet(nn: Any, normalise: Callable[..., Any], weights: dict[str, Any], x: Any) -> Any:
    """The logits of images, in gpudsl or in torch. The names of the weights give the blocks."""

    def layer(x: Any, conv: str, norm: str, stride: int) -> Any:
        filters = weights[f"{conv}.weight"]
        x = nn.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        return normalise(weights, norm, x)

    def block(x: Any, at: str, stride: int) -> Any:
        is_bottleneck = f"{at}.conv3.weight" in weights
        y = x
        for k, step in enumerate((1, stride, 1) if is_bottleneck else (stride, 1), 1):
            y = layer(y if k == 1 else nn.relu(y), f"{at}.conv{k}", f"{at}.bn{k}", step)
        if f"{at}.downsample.0.weight" in weights:
            x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        y += x
        return nn.relu(y)

    x = nn.max_pool2d(nn.relu(layer(x, "conv1", "bn1", 2)), 3, 2, 1)
    for stage in range(1, 5):
        for number in itertools.count():
            if f"layer{stage}.{number}.conv1.weight" not in weights:
                break
            x = block(x, f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def _arrays(model: str) -> dict[str, np.ndarray]:
    arrays = load_file(hf_hub_download(model, "model.safetensors"))
    return {name: x for name, x in arrays.items() if x.dtype == np.float32}


@cache
def _gpudsl(model: str) -> Callable[[np.ndarray], Callable[[], Any]]:
    """The weights stay on the device, with each batch norm as a scale and a shift."""
    arrays = _arrays(model)
    for at in [name.removesuffix(".running_var") for name in arrays if "running_var" in name]:
        scale = arrays.pop(f"{at}.weight") / np.sqrt(arrays.pop(f"{at}.running_var") + _EPSILON)
        shift = arrays.pop(f"{at}.bias") - arrays.pop(f"{at}.running_mean") * scale
        arrays |= {f"{at}.scale": scale[:, None, None], f"{at}.shift": shift[:, None, None]}
    uploads = gd.run(gd.traverse(gd.upload, arrays.values()), "llvm").unwrap()
    weights = dict(zip(arrays, uploads, strict=True))

    def normalise(weights: dict[str, Any], at: str, x: Any) -> Any:
        return x * weights[f"{at}.scale"] + weights[f"{at}.shift"]

    f = gd.jit(lambda weights, x: resnet(gd.nn, normalise, weights, x), on="llvm")
    return lambda images: lambda: f(weights, images).unwrap()


@cache
def _torch(model: str) -> Callable[[np.ndarray], Callable[[], Any]]:
    """As torchvision runs it, with `relu` in place. The images are `channels_last` beforehand."""
    import torch
    from torch.nn import functional

    def tensor(x: np.ndarray) -> Any:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return torch.tensor(x).contiguous(memory_format=layout)

    def normalise(weights: dict[str, Any], at: str, x: Any) -> Any:
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(weights[f"{at}.{name}"] for name in names), eps=_EPSILON)

    weights = {name: tensor(x) for name, x in _arrays(model).items()}
    nn = SimpleNamespace(conv2d=torch.conv2d, max_pool2d=functional.max_pool2d, relu=torch.relu_)
    f = torch.inference_mode()(resnet)
    return lambda images: partial(f, nn, normalise, weights, tensor(images))


def _serve(library: str, pipe: Connection) -> None:
    def prepare(name: str) -> Callable[[], Any]:
        model, batch = _CASES[name]
        images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
        return (_gpudsl if library == "llvm" else _torch)(model)(images)

    serve_requests(prepare, pipe, first_call)


def main() -> None:
    options = parse("resnet", __doc__, list(_CASES), {"torch": "torch"})
    with processes(_serve, begin(options.peers)) as pipes:
        comparison = Comparison(pipes, matches, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        ratios.record(options.ratios, ratios.MODELS, comparison.print_table("model", options.names))


if __name__ == "__main__":
    main()
