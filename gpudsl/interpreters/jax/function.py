"""`to_jax`: wraps a function of tensors as a JAX function, which inlines its graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base import trees
from gpudsl.base.dtypes import BOOL, F32, F64, is_float, is_inexact, is_integer, real_dtype
from gpudsl.base.errors import InvalidArgument, Unsupported
from gpudsl.graph import primitives as p
from gpudsl.graph.decomposing import decomposed
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph, is_multi_result
from gpudsl.interpreters.jax.differentiable import DifferentiableLowering
from gpudsl.interpreters.jax.faults import Check, Fault, halved, report
from gpudsl.interpreters.jax.host import captured, host_copy
from gpudsl.interpreters.jax.lowering import Lowering
from gpudsl.interpreters.jax.meshes import explicit_mesh
from gpudsl.interpreters.jax.settings import tracing_settings
from gpudsl.passes.capabilities import refuse_lacking
from gpudsl.runtime.failures import Blame
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import Spec, Static, flatten_arguments
from gpudsl.tracing.guards import Guard, GuardedCache
from gpudsl.tracing.trace import Traceable, trace

_SIGNATURES_KEPT = 256
_X64 = "JAX's x64 mode, which is off: set JAX_ENABLE_X64=1, or use jax.enable_x64(True)"


def as_function(f: Traceable[Any], check: bool) -> Callable[..., Any]:
    """The JAX function for `f.fn`."""
    specialisations: GuardedCache[_Specialised] = GuardedCache(_SIGNATURES_KEPT)

    @functools.wraps(f.fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        x64 = jax.dtypes.canonicalize_dtype(F64) == F64
        leaves, structure = jax.tree.flatten(f._mark_static(args, kwargs))
        specs = tuple(map(_spec_of, leaves))
        arguments = flatten_arguments(specs, {})

        def on_leaves(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return f.fn(*args, **kwargs)

        if (found := specialisations.find(key := (structure, arguments.signature, x64))) is None:
            guard = Guard(f.fn, arguments.statics)
            found = _Specialised(on_leaves, specs, check, x64)
            specialisations.put(key, found, guard, arguments.mortal)
        pairs = zip(leaves, arguments.values, strict=True)
        return found([leaf if isinstance(leaf, Array) else taken for leaf, taken in pairs])

    return function


def _spec_of(leaf: Any) -> Any:
    """The spec to trace for a JAX array. Under a transformation, a Python float is one too."""
    if isinstance(leaf, Tensor | Spec) or trees.flatten(leaf)[1] != (None,):
        raise InvalidArgument(
            f"a JAX function takes arrays and pytrees of them, and a {type(leaf).__name__} is not "
            "one: download a tensor first, and register a class with jax.tree_util"
        )
    if not isinstance(leaf, Array):
        return leaf
    kind = jax.typeof(leaf)
    if jnp.issubdtype(kind.dtype, jax.dtypes.extended):
        raise InvalidArgument(f"{kind.dtype} is not a dtype of tensors: see jax.random.key_data")
    is_python_float = kind.weak_type and not kind.shape and is_float(kind.dtype)
    return 0.0 if is_python_float else Spec(kind.shape, kind.dtype)


class _Specialised:
    """The function at one signature. Inside, it has 64-bit types whatever the caller's mode."""

    def __init__(
        self, f: Callable[..., Any], specs: tuple[Any, ...], check: bool, x64: bool
    ) -> None:
        def flattened(*leaves: Any) -> Any:
            results, self._structure = jax.tree.flatten(f(*leaves))
            return results

        self._trace, arguments = trace(flattened, specs, decompose=False)
        graph, inputs, scalars, lines = self._trace.frozen
        graph, lines = decomposed(graph, lines)
        self._decomposed = Frozen(graph, inputs, scalars, lines)
        self._dtypes: list[Any] = [
            None if isinstance(x, Static) else x.dtype for x in arguments.kinds
        ]
        self._check, self._x64 = check, x64
        self._checks: list[Check] = []
        if not x64:
            _refuse_float64(self._decomposed)
        self._jitted = jax.jit(self._evaluate)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        given = [
            None if dtype is None else _as_array(leaf)
            for leaf, dtype in zip(leaves, self._dtypes, strict=True)
        ]
        with tracing_settings():
            outputs, fault = self._run_on_mesh(given)
        if fault is not None:
            report(self._checks, self._trace.frozen, fault)
        return jax.tree.unflatten(self._structure, self._trace.result(outputs))

    def _run_on_mesh(self, given: list[Any]) -> Any:
        """Axes that are sharded explicitly are left to XLA where JAX's rules cannot follow them."""
        try:
            return self._jitted(given)
        except Exception as error:
            mesh = explicit_mesh(given)
            if mesh is None or isinstance(error, jax.errors.JaxRuntimeError):
                raise
        whole = jax.NamedSharding(mesh, jax.P())  # type: ignore[no-untyped-call]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.jit(jax.sharding.auto_axes(self._evaluate, out_sharding=whole))(given)

    def _evaluate(self, given: list[Any]) -> tuple[list[Array], Fault | None]:
        graph, inputs, scalars, _ = self._trace.frozen

        def value(source: Any) -> Array:
            if type(source) is not int:
                return captured(source)
            return lax.convert_element_type(given[source], self._dtypes[source])

        plain = self._decomposed.graph
        with Blame(self._decomposed):
            refuse_lacking(plain, "jax", (), debug=False)
        parameters = list(map(value, scalars))
        lowering = DifferentiableLowering(None, parameters, checked=self._check, x64=self._x64)
        outputs = lowering.evaluate(graph, list(map(value, inputs)))
        if not self._x64:
            outputs = [
                _to_32_bits(x, step_id, _fits_int32(plain, plain_id), lowering)
                for x, step_id, plain_id in zip(outputs, graph.outputs, plain.outputs, strict=True)
            ]
        self._checks = lowering.checks
        return outputs, halved(lowering.fault) if self._checks else None


def _as_array(leaf: Any) -> Any:
    """A tracer may hold a Python number, whose dtype would change with the x64 mode."""
    if not isinstance(leaf, Array):
        return host_copy(leaf)
    return lax.convert_element_type(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else leaf


def _refuse_float64(work: Frozen) -> None:
    """Without x64, a float64 array cannot be an argument, a result, or differentiated."""
    graph, inputs, _, _ = work
    with Blame(work):
        _refuse_float64_tangents(graph, [type(source) is int for source in inputs])
        has_data: list[bool] = []
        for step_id, (op, operands, shape, dtype) in enumerate(graph.steps):
            has_data.append(bool(shape) or isinstance(op, p.Input))
            has_data[step_id] |= any(has_data[operand] for operand in operands)
            if real_dtype(dtype) == F64 and step_id in graph.outputs and has_data[step_id]:
                raise _needs_x64(f"a {dtype} result").at_step(step_id)


def _refuse_float64_tangents(graph: Graph, from_caller: Sequence[bool]) -> None:
    """Refuses float64 wherever the derivative of one of the caller's arrays could flow."""
    flows: list[bool] = []
    for step_id, (op, operands, _, dtype) in enumerate(graph.steps):
        given = [flows[operand] for operand in operands]
        reached = from_caller[op.index] if isinstance(op, p.Input) else any(given)
        flows.append(reached and (is_inexact(dtype) or is_multi_result(op)))
        is_python_float = isinstance(op, p.Result) and not graph.steps[step_id].shape
        flows[step_id] &= not (is_python_float and dtype == F64)
        if flows[step_id] and real_dtype(dtype) == F64:
            raise _needs_x64(f"{dtype} data").at_step(step_id)
        for body, inner in enumerate(op.bodies if isinstance(op, p.Control) else ()):
            try:
                _refuse_float64_tangents(inner, given)
            except Unsupported as error:
                raise error.within(step_id, body) from None


def _needs_x64(what: str) -> Unsupported:
    return Unsupported(f"{what} needs {_X64}. Or else convert to float32")


def _to_32_bits(x: Array, step_id: int, is_small: bool, lowering: Lowering) -> Array:
    """`x`, the value of an output step, in 32 bits for a caller without x64."""
    if x.dtype.itemsize < 8:
        return x
    short = x.astype(np.dtype(f"{x.dtype.kind}4") if is_integer(x.dtype) else F32)
    if is_integer(x.dtype) and x.size and not is_small:

        def too_large(value: int) -> Unsupported:
            return Unsupported(f"the result {value} does not fit {short.dtype}, so needs {_X64}")

        lowering.require(short.astype(x.dtype) == x, x, Check((step_id,), x.dtype, too_large))
    return short


def _fits_int32(graph: Graph, step_id: int) -> bool:
    """Whether the step holds positions or counts that are sure to fit 32 bits."""
    while isinstance((step := graph.steps[step_id]).op, p.View):
        (step_id,) = step.operands
    source = graph.steps[step.operands[0]] if step.operands else step
    match step.op:
        case p.Reduce("sum") if source.op == p.Map("cast"):
            is_count = graph.steps[source.operands[0]].dtype == BOOL
        case p.Reduce("argmin" | "argmax") | p.Sort() | p.Iota():
            is_count = True
        case _:
            is_count = False
    return is_count and source.nbytes // source.dtype.itemsize < 2**31
