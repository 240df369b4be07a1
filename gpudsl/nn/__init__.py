"""Neural network layers, as compositions of the array functions.

Half floats are computed in float32, and rounded once. Integers become the float type that `exp`
gives them, except in `relu`, the convolutions, `max_pool2d` and the nearest `resize`.
"""

from gpudsl.nn.activations import gelu, relu, sigmoid, silu, softplus
from gpudsl.nn.labels import cross_entropy, one_hot
from gpudsl.nn.normalisation import layer_norm, rms_norm
from gpudsl.nn.probabilities import log_softmax, logsumexp, softmax
from gpudsl.nn.quantisation import Quantized, quantize
from gpudsl.nn.rotary import rope
from gpudsl.nn.scaled_dot_product import attention
from gpudsl.tensor.convolution import avg_pool2d, conv1d, conv2d, conv3d, max_pool2d
from gpudsl.tensor.resizing import resize
from gpudsl.tensor.transposed_convolution import conv_transpose2d

__all__ = [
    "Quantized",
    "attention",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "max_pool2d",
    "one_hot",
    "quantize",
    "relu",
    "resize",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
