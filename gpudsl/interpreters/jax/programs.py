"""Runs an inlined scalar program on whole arrays, with a mask of the active elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import BOOL, I64, DType
from gpudsl.graph import scalar_ir as s
from gpudsl.interpreters.jax import reductions
from gpudsl.passes.divergence import divergence_of
from gpudsl.passes.kernel_inlining import FlatProgram
from gpudsl.passes.liveness import exit_labels


class MaskedRun:
    """One run of `flat` for `size` elements. Each variable is a vector.

    `apply(name, operands, dtype, active)` computes a scalar operation, and `carry` is applied to
    the state of each loop.
    """

    def __init__(
        self,
        flat: FlatProgram,
        size: int,
        tables: Sequence[Array],
        apply: Callable[[str, Sequence[Array], DType, Array], Array],
        carry: Callable[[Any], Any],
    ) -> None:
        self._flat, self._size, self._tables = flat, size, tables
        self._apply, self._carry, self._divergence = apply, carry, divergence_of(flat)
        self._values: dict[s.Variable | s.Local, Array] = {}
        self._none_active = jnp.zeros(size, BOOL)
        self._active = ~self._none_active
        self._exits: dict[int, Array] = {}

    def run(self, arguments: Sequence[Array], wanted: Array) -> list[Array]:
        """The results. Unless they are `wanted`, the arguments may be garbage, and no loop runs."""
        self._active &= wanted
        for parameter, argument in zip(self._flat.parameters, arguments, strict=True):
            self._values[parameter] = jnp.broadcast_to(argument.ravel(), self._size)
        self._body(self._flat.body)
        return list(map(self._get, self._flat.results))

    def _get(self, x: s.Operand | s.Local) -> Array:
        if isinstance(x, s.Literal):
            return jnp.broadcast_to(np.asarray(x.value), self._size)
        if x in self._values:
            return self._values[x]
        return jnp.zeros((self._size, x.size) if isinstance(x, s.Local) else self._size, x.dtype)

    def _body(self, body: s.Body) -> None:
        for statement in body:
            match statement:
                case s.If(condition, then, otherwise):
                    before, holds = self._active, self._get(condition)
                    self._active = before & holds
                    self._body(then)
                    first, self._active = self._active, before & ~holds
                    self._body(otherwise)
                    self._active |= first
                case s.Block(label, inner):
                    self._exits[label] = self._none_active
                    self._body(inner)
                    self._active |= self._exits.pop(label)
                case s.Exit(label):
                    self._exits[label] |= self._active
                    self._active = self._none_active
                case s.Loop():
                    self._loop(statement)
                case s.Store(array, position, value):
                    is_written = self._active[:, None] & self._one_hot(array, position)
                    new = self._get(value)[:, None]
                    self._values[array] = jnp.where(is_written, new, self._get(array))
                case s.Let() | s.Length() | s.Load():
                    new = self._value(statement)
                    if id(statement) in self._divergence.masked:
                        new = jnp.where(self._active, new, self._get(statement.target))
                    self._values[statement.target] = new

    def _loop(self, loop: s.Loop) -> None:
        keys: list[s.Variable | s.Local] = [
            *self._divergence.changed_by(loop.body, self._divergence.live.before[id(loop)]),
            *dict.fromkeys(x.array for x in s.walk(loop.body) if isinstance(x, s.Store)),
        ]
        labels, outside = sorted(exit_labels(loop.body)), dict(self._values)

        def state() -> Any:
            exits = [self._exits[label] for label in labels]
            return self._carry((self._active, list(map(self._get, keys)), exits))

        def load(carried: Any) -> None:
            self._active, values, exits = carried
            self._values = outside | dict(zip(keys, values, strict=True))
            self._exits.update(zip(labels, exits, strict=True))

        def trip(carried: Any) -> Any:
            load(carried)
            self._body(loop.body)
            return state()

        load(lax.while_loop(lambda carried: carried[0].any(), trip, state()))

    def _one_hot(self, array: s.Local, position: s.Operand) -> Array:
        return self._get(position)[:, None] == lax.iota(I64, array.size)

    def _value(self, statement: s.Let | s.Length | s.Load) -> Array:
        dtype = statement.target.dtype
        match statement:
            case s.Let(_, name, operands):
                return self._apply(name, list(map(self._get, operands)), dtype, self._active)
            case s.Length(_, table, axis):
                return jnp.full(self._size, self._tables[table.number].shape[axis], I64)
        array, position = statement.array, self._get(statement.position)
        if isinstance(array, s.Local):
            position = lax.iota(I64, self._size) * array.size + position.clip(0, array.size - 1)
        source = self._get(array) if isinstance(array, s.Local) else self._tables[array.number]
        if not source.size:
            return jnp.zeros(self._size, dtype)
        return reductions.take(source.ravel(), position, 0)
