"""A pure-functional GPU effect DSL: build `GPU[A]` programs over tensors, run them anywhere."""

# `import name as name` makes a name public: for type checkers, the API reference and `__all__`.

from importlib import import_module as _import_module
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING

from numpy import bool as bool
from numpy import complex64 as complex64
from numpy import complex128 as complex128
from numpy import float16 as float16
from numpy import float32 as float32
from numpy import float64 as float64
from numpy import int8 as int8
from numpy import int16 as int16
from numpy import int32 as int32
from numpy import int64 as int64
from numpy import uint8 as uint8
from numpy import uint16 as uint16
from numpy import uint32 as uint32
from numpy import uint64 as uint64

from gpudsl import fft as fft
from gpudsl import linalg as linalg
from gpudsl import nn as nn
from gpudsl import random as random
from gpudsl import tree as tree
from gpudsl.base import dtypes as _dtypes
from gpudsl.base.errors import DeviceUnavailable as DeviceUnavailable
from gpudsl.base.errors import GPUError as GPUError
from gpudsl.base.errors import InvalidArgument as InvalidArgument
from gpudsl.base.errors import InvalidShape as InvalidShape
from gpudsl.base.errors import KernelFailed as KernelFailed
from gpudsl.base.errors import Other as Other
from gpudsl.base.errors import OutOfMemory as OutOfMemory
from gpudsl.base.errors import TimedOut as TimedOut
from gpudsl.base.errors import TransferFailed as TransferFailed
from gpudsl.base.errors import Unsupported as Unsupported
from gpudsl.base.scopes import scope as scope
from gpudsl.effects.asynchronous import run_async as run_async
from gpudsl.effects.combinators import bracket as bracket
from gpudsl.effects.combinators import defer as defer
from gpudsl.effects.combinators import do as do
from gpudsl.effects.combinators import parallel as parallel
from gpudsl.effects.combinators import sequence as sequence
from gpudsl.effects.combinators import traverse as traverse
from gpudsl.effects.devices import active_backend as active_backend
from gpudsl.effects.devices import close_session as close_session
from gpudsl.effects.devices import list_devices as list_devices
from gpudsl.effects.devices import open_session as open_session
from gpudsl.effects.devices import with_session as with_session
from gpudsl.effects.explain import explain as explain
from gpudsl.effects.iteration import StreamIterator as StreamIterator
from gpudsl.effects.iteration import iterate as iterate
from gpudsl.effects.jit import Jitted as Jitted
from gpudsl.effects.jit import jit as jit
from gpudsl.effects.profile import profile as profile
from gpudsl.effects.program import GPU as GPU
from gpudsl.effects.program import Do as Do
from gpudsl.effects.program import fail as fail
from gpudsl.effects.program import pure as pure
from gpudsl.effects.results import GPUFailed as GPUFailed
from gpudsl.effects.results import GPUResult as GPUResult
from gpudsl.effects.results import GPUSuccess as GPUSuccess
from gpudsl.effects.runloop import run as run
from gpudsl.effects.selections import compress as compress
from gpudsl.effects.selections import filter as filter
from gpudsl.effects.selections import nonzero as nonzero
from gpudsl.effects.selections import unique_all as unique_all
from gpudsl.effects.selections import unique_counts as unique_counts
from gpudsl.effects.selections import unique_inverse as unique_inverse
from gpudsl.effects.selections import unique_values as unique_values
from gpudsl.effects.stream import Stream as Stream
from gpudsl.effects.to_jax import to_jax as to_jax
from gpudsl.effects.transfers import asarray as asarray
from gpudsl.effects.transfers import compute as compute
from gpudsl.effects.transfers import download as download
from gpudsl.effects.transfers import from_dlpack as from_dlpack
from gpudsl.effects.uploads import PackMode as PackMode
from gpudsl.effects.uploads import upload as upload
from gpudsl.kernels.combinators import generate as generate
from gpudsl.kernels.combinators import map as map
from gpudsl.kernels.combinators import reduce as reduce
from gpudsl.kernels.combinators import scan as scan
from gpudsl.kernels.decorators import debug_print as debug_print
from gpudsl.kernels.decorators import extern as extern
from gpudsl.kernels.decorators import kernel as kernel
from gpudsl.reports.plan import Plan as Plan
from gpudsl.reports.profile import Profile as Profile
from gpudsl.runtime.interpreter import DeviceInfo as DeviceInfo
from gpudsl.runtime.interpreter import Interpreter as Interpreter
from gpudsl.runtime.session import Session as Session
from gpudsl.runtime.session import Target as Target
from gpudsl.tensor import inspection as _inspection
from gpudsl.tensor import methods as _methods
from gpudsl.tensor.bitcasting import bitcast as bitcast
from gpudsl.tensor.contractions import dot as dot
from gpudsl.tensor.contractions import einsum as einsum
from gpudsl.tensor.contractions import matmul as matmul
from gpudsl.tensor.contractions import outer as outer
from gpudsl.tensor.contractions import tensordot as tensordot
from gpudsl.tensor.contractions import vecdot as vecdot
from gpudsl.tensor.covariance import cov as cov
from gpudsl.tensor.creation import empty as empty
from gpudsl.tensor.creation import empty_like as empty_like
from gpudsl.tensor.creation import eye as eye
from gpudsl.tensor.creation import full as full
from gpudsl.tensor.creation import full_like as full_like
from gpudsl.tensor.creation import meshgrid as meshgrid
from gpudsl.tensor.creation import ones as ones
from gpudsl.tensor.creation import ones_like as ones_like
from gpudsl.tensor.creation import tril as tril
from gpudsl.tensor.creation import triu as triu
from gpudsl.tensor.creation import zeros as zeros
from gpudsl.tensor.creation import zeros_like as zeros_like
from gpudsl.tensor.diagonals import diag as diag
from gpudsl.tensor.diagonals import diagonal as diagonal
from gpudsl.tensor.diagonals import trace as trace
from gpudsl.tensor.dynamic_slices import dynamic_slice as dynamic_slice
from gpudsl.tensor.dynamic_slices import dynamic_update_slice as dynamic_update_slice
from gpudsl.tensor.elementwise import abs as abs
from gpudsl.tensor.elementwise import add as add
from gpudsl.tensor.elementwise import bitwise_and as bitwise_and
from gpudsl.tensor.elementwise import bitwise_invert as bitwise_invert
from gpudsl.tensor.elementwise import bitwise_left_shift as bitwise_left_shift
from gpudsl.tensor.elementwise import bitwise_or as bitwise_or
from gpudsl.tensor.elementwise import bitwise_right_shift as bitwise_right_shift
from gpudsl.tensor.elementwise import bitwise_xor as bitwise_xor
from gpudsl.tensor.elementwise import clip as clip
from gpudsl.tensor.elementwise import divide as divide
from gpudsl.tensor.elementwise import equal as equal
from gpudsl.tensor.elementwise import exp as exp
from gpudsl.tensor.elementwise import floor_divide as floor_divide
from gpudsl.tensor.elementwise import greater as greater
from gpudsl.tensor.elementwise import greater_equal as greater_equal
from gpudsl.tensor.elementwise import less as less
from gpudsl.tensor.elementwise import less_equal as less_equal
from gpudsl.tensor.elementwise import log as log
from gpudsl.tensor.elementwise import logical_and as logical_and
from gpudsl.tensor.elementwise import logical_not as logical_not
from gpudsl.tensor.elementwise import logical_or as logical_or
from gpudsl.tensor.elementwise import logical_xor as logical_xor
from gpudsl.tensor.elementwise import maximum as maximum
from gpudsl.tensor.elementwise import minimum as minimum
from gpudsl.tensor.elementwise import multiply as multiply
from gpudsl.tensor.elementwise import negative as negative
from gpudsl.tensor.elementwise import not_equal as not_equal
from gpudsl.tensor.elementwise import positive as positive
from gpudsl.tensor.elementwise import pow as pow
from gpudsl.tensor.elementwise import reciprocal as reciprocal
from gpudsl.tensor.elementwise import remainder as remainder
from gpudsl.tensor.elementwise import sqrt as sqrt
from gpudsl.tensor.elementwise import square as square
from gpudsl.tensor.elementwise import subtract as subtract
from gpudsl.tensor.elementwise import tanh as tanh
from gpudsl.tensor.elementwise import where as where
from gpudsl.tensor.finite_differences import gradient as gradient
from gpudsl.tensor.histograms import histogram as histogram
from gpudsl.tensor.indexing import take as take
from gpudsl.tensor.indexing import take_along_axis as take_along_axis
from gpudsl.tensor.inspection import __array_namespace_info__ as __array_namespace_info__
from gpudsl.tensor.inspection import can_cast as can_cast
from gpudsl.tensor.inspection import finfo as finfo
from gpudsl.tensor.inspection import iinfo as iinfo
from gpudsl.tensor.inspection import isdtype as isdtype
from gpudsl.tensor.inspection import result_type as result_type
from gpudsl.tensor.interpolation import interp as interp
from gpudsl.tensor.joining import concat as concat
from gpudsl.tensor.joining import concatenate as concatenate
from gpudsl.tensor.joining import hstack as hstack
from gpudsl.tensor.joining import repeat as repeat
from gpudsl.tensor.joining import roll as roll
from gpudsl.tensor.joining import split as split
from gpudsl.tensor.joining import stack as stack
from gpudsl.tensor.joining import tile as tile
from gpudsl.tensor.joining import unstack as unstack
from gpudsl.tensor.joining import vstack as vstack
from gpudsl.tensor.manipulation import astype as astype
from gpudsl.tensor.manipulation import broadcast_arrays as broadcast_arrays
from gpudsl.tensor.manipulation import broadcast_shapes as broadcast_shapes
from gpudsl.tensor.manipulation import broadcast_to as broadcast_to
from gpudsl.tensor.manipulation import expand_dims as expand_dims
from gpudsl.tensor.manipulation import flip as flip
from gpudsl.tensor.manipulation import matrix_transpose as matrix_transpose
from gpudsl.tensor.manipulation import moveaxis as moveaxis
from gpudsl.tensor.manipulation import permute_dims as permute_dims
from gpudsl.tensor.manipulation import ravel as ravel
from gpudsl.tensor.manipulation import reshape as reshape
from gpudsl.tensor.manipulation import squeeze as squeeze
from gpudsl.tensor.manipulation import swapaxes as swapaxes
from gpudsl.tensor.manipulation import transpose as transpose
from gpudsl.tensor.number_parts import angle as angle
from gpudsl.tensor.number_parts import ceil as ceil
from gpudsl.tensor.number_parts import conj as conj
from gpudsl.tensor.number_parts import copysign as copysign
from gpudsl.tensor.number_parts import floor as floor
from gpudsl.tensor.number_parts import imag as imag
from gpudsl.tensor.number_parts import isfinite as isfinite
from gpudsl.tensor.number_parts import isinf as isinf
from gpudsl.tensor.number_parts import isnan as isnan
from gpudsl.tensor.number_parts import nextafter as nextafter
from gpudsl.tensor.number_parts import real as real
from gpudsl.tensor.number_parts import rint as rint
from gpudsl.tensor.number_parts import round as round
from gpudsl.tensor.number_parts import sign as sign
from gpudsl.tensor.number_parts import signbit as signbit
from gpudsl.tensor.number_parts import trunc as trunc
from gpudsl.tensor.padding import pad as pad
from gpudsl.tensor.padding import sliding_window_view as sliding_window_view
from gpudsl.tensor.quantiles import median as median
from gpudsl.tensor.quantiles import quantile as quantile
from gpudsl.tensor.ranges import arange as arange
from gpudsl.tensor.ranges import linspace as linspace
from gpudsl.tensor.reductions import all as all
from gpudsl.tensor.reductions import any as any
from gpudsl.tensor.reductions import argmax as argmax
from gpudsl.tensor.reductions import argmin as argmin
from gpudsl.tensor.reductions import count_nonzero as count_nonzero
from gpudsl.tensor.reductions import max as max
from gpudsl.tensor.reductions import mean as mean
from gpudsl.tensor.reductions import min as min
from gpudsl.tensor.reductions import prod as prod
from gpudsl.tensor.reductions import sum as sum
from gpudsl.tensor.sorting import TopK as TopK
from gpudsl.tensor.sorting import argsort as argsort
from gpudsl.tensor.sorting import isin as isin
from gpudsl.tensor.sorting import searchsorted as searchsorted
from gpudsl.tensor.sorting import sort as sort
from gpudsl.tensor.sorting import top_k as top_k
from gpudsl.tensor.statistics import cumprod as cumprod
from gpudsl.tensor.statistics import cumsum as cumsum
from gpudsl.tensor.statistics import cumulative_prod as cumulative_prod
from gpudsl.tensor.statistics import cumulative_sum as cumulative_sum
from gpudsl.tensor.statistics import diff as diff
from gpudsl.tensor.statistics import std as std
from gpudsl.tensor.statistics import var as var
from gpudsl.tensor.tensor import Tensor as Tensor
from gpudsl.tensor.tensor import Tensor0 as Tensor0
from gpudsl.tensor.tensor import Tensor1 as Tensor1
from gpudsl.tensor.tensor import Tensor2 as Tensor2
from gpudsl.tensor.tensor import Tensor3 as Tensor3
from gpudsl.tensor.tensor import Tensor4 as Tensor4
from gpudsl.tensor.tolerances import isclose as isclose
from gpudsl.tensor.tolerances import nan_to_num as nan_to_num
from gpudsl.tensor.transcendental import acos as acos
from gpudsl.tensor.transcendental import acosh as acosh
from gpudsl.tensor.transcendental import asin as asin
from gpudsl.tensor.transcendental import asinh as asinh
from gpudsl.tensor.transcendental import atan as atan
from gpudsl.tensor.transcendental import atan2 as atan2
from gpudsl.tensor.transcendental import atanh as atanh
from gpudsl.tensor.transcendental import cos as cos
from gpudsl.tensor.transcendental import cosh as cosh
from gpudsl.tensor.transcendental import erf as erf
from gpudsl.tensor.transcendental import erfc as erfc
from gpudsl.tensor.transcendental import expm1 as expm1
from gpudsl.tensor.transcendental import hypot as hypot
from gpudsl.tensor.transcendental import log1p as log1p
from gpudsl.tensor.transcendental import log2 as log2
from gpudsl.tensor.transcendental import log10 as log10
from gpudsl.tensor.transcendental import logaddexp as logaddexp
from gpudsl.tensor.transcendental import rsqrt as rsqrt
from gpudsl.tensor.transcendental import sin as sin
from gpudsl.tensor.transcendental import sinh as sinh
from gpudsl.tensor.transcendental import tan as tan
from gpudsl.tensor.updates import bincount as bincount
from gpudsl.tracing.arguments import Spec as Spec
from gpudsl.tracing.control import cond as cond
from gpudsl.tracing.control import fori_loop as fori_loop
from gpudsl.tracing.control import scan_loop as scan_loop
from gpudsl.tracing.control import while_loop as while_loop
from gpudsl.tracing.dims import Dim as Dim
from gpudsl.transforms.controls import checkpoint as checkpoint
from gpudsl.transforms.controls import custom_vjp as custom_vjp
from gpudsl.transforms.controls import stop_gradient as stop_gradient
from gpudsl.transforms.gradients import grad as grad
from gpudsl.transforms.gradients import jvp as jvp
from gpudsl.transforms.gradients import value_and_grad as value_and_grad
from gpudsl.transforms.gradients import vjp as vjp
from gpudsl.transforms.jacobians import hessian as hessian
from gpudsl.transforms.jacobians import jacobian as jacobian
from gpudsl.transforms.mapping import vmap as vmap

__array_api_version__ = _inspection.API_VERSIONS[-1]
newaxis = None

# NumPy's names for elementwise functions that the Array API names differently.
absolute = abs
power = pow
mod = remainder
true_divide = divide
invert = bitwise_invert
bitwise_not = bitwise_invert
left_shift = bitwise_left_shift
right_shift = bitwise_right_shift
around = round
conjugate = conj
arcsin = asin
arccos = acos
arctan = atan
arctan2 = atan2
arcsinh = asinh
arccosh = acosh
arctanh = atanh

_methods.attach_methods(namespace=_import_module(__name__))

if TYPE_CHECKING:  # With no `__getattr__` in sight, type checkers reject unknown names.
    from gpudsl.aot import Bundle as Bundle
    from gpudsl.aot import Entry as Entry
    from gpudsl.aot import Loaded as Loaded
    from gpudsl.aot import build as build
    from gpudsl.aot import load as load
    from gpudsl.base.dtypes import bfloat16 as bfloat16
else:
    _FROM_AOT = ("Bundle", "Entry", "Loaded", "build", "load")
    __all__ = [
        name
        for name, value in globals().copy().items()
        if not (name.startswith("_") or name == "TYPE_CHECKING" or isinstance(value, _ModuleType))
    ]
    __all__ += ["__array_api_version__", "__array_namespace_info__", "fft", "linalg"]
    __all__ += ["nn", "random", "tree"]
    __all__ += ["bfloat16", *_FROM_AOT]

    def __getattr__(name):
        """Loads what is slow or optional on first use."""
        if name == "bfloat16":
            return _dtypes.bf16().type
        if name in ("aot", "distributed", "interpreters", "testing"):
            return _import_module(f".{name}", __name__)
        if name in _FROM_AOT:
            from gpudsl import aot

            return getattr(aot, name)
        raise AttributeError(f"module 'gpudsl' has no attribute {name!r}")
