"""The three methods of `MultiHeadAttention` that a subclass may override, and their checks."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.core.grouped_heads import repeat_heads
from keras_attention.layers.base import Attention
from keras_attention.layers.projection import project
from keras_attention.support import checks
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import leading_sizes


class HookedAttention(Attention):
    _has_builtin_hooks = Shortcut("project_query", "project_key_value", "combine_heads")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not self._has_builtin_hooks:
            self.build: Callable[..., None] = self._then_run_hooks(self.build)

    def project_query(self, source: Tensor) -> Tensor:
        """The queries `[B,F,N,H]` of `source` `[B,F,D]`. Head norms and positions follow."""
        return project(self._projection("query"), source, self.head_count, self.head_size)

    def project_key_value(self, target: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The keys `[B,T,K,H]` and values `[B,T,K,V]` to cache. `value` defaults to `target`."""
        heads = self.key_value_head_count
        key = project(self._projection("key"), target, heads, self.head_size)
        return key, project(self._projection("value"), value, heads, self.value_head_size)

    def combine_heads(self, context: Tensor, source: Tensor) -> Tensor:
        """The output `[B,F,·]`, from the contexts `[B,F,N,V]` and the input of `project_query`."""
        heads = context.shape[2:]
        if len(heads) != 2 or (None not in heads and heads[0] * heads[1] != self.context_size):
            raise ValueError(
                f"{type(self).__name__} passed combine_heads the shape {tuple(context.shape)}, but "
                f"it takes [B, F, N, V] with N * V = context_size = {self.context_size}."
            )
        output = ops.reshape(context, (*leading_sizes(context, 2), self.context_size))
        return output if self.output_size is None else project(self._projection("output"), output)

    def _projection(self, part: str) -> keras.layers.Dense:
        if (projection := getattr(self, f"{part}_projection")) is None:
            raise ValueError(
                f"{type(self).__name__}.projections leaves out {part!r}, but a built-in hook that "
                "needs it was run. List it there, or override that hook."
            )
        return projection

    def _position_heads(self, part: str, vectors: Tensor) -> Tensor:
        projection = getattr(self, f"position_{part}_projection") or self._projection(part)
        if (
            part == "key"
            and projection is self.key_projection
            and self.target_size != self.source_size
        ):
            raise ValueError(
                'RelativeVectors(projections="shared") needs a source and a target of one width. '
                f"Received {self.source_size} and {self.target_size}."
            )
        count = projection.units // self.head_size
        heads = ops.transpose(project(projection, vectors, count, self.head_size), (1, 0, 2))
        return repeat_heads(heads, self.head_count, axis=0)

    def _queries(self, source: Tensor) -> Tensor:
        sizes = self.head_count, self.head_size
        return self._result("project_query's result", self.project_query(source), source, *sizes)

    def _keys_and_values(self, target: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        pair, heads = self.project_key_value(target, value), self.key_value_head_count
        key, value = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
        return (
            self._result("project_key_value's key", key, target, heads, self.head_size),
            self._result("project_key_value's value", value, target, heads, self.value_head_size),
        )

    def _output(self, context: Tensor, source: Tensor) -> Tensor:
        output, width = self.combine_heads(context, source), self.output_size or self.context_size
        output = self._result("combine_heads's result", output, source, width)
        return ops.reshape(output, (-1, width)) if self.matrix_result else output

    def _result(self, name: str, x: Tensor, tokens: Tensor, *sizes: int) -> Tensor:
        """What a hook gave for `tokens`, in the compute dtype and with static last `sizes`."""
        name = f"{type(self).__name__}.{name}"
        if not ops.is_tensor(x):
            raise ValueError(f"{name} must be a tensor. Received {type(x).__name__}.")
        axes = "B, L, heads, head size" if len(sizes) == 2 else "B, L, output_size or context_size"
        checks.shape(name, x, axes, (*tokens.shape[:2], *sizes))
        x = ops.reshape(x, (*ops.shape(x)[:2], *sizes)) if None in x.shape[2:] else x
        return ops.cast(x, self.compute_dtype)

    def _run_hooks(self, x: Tensor) -> Tensor:
        """The hooks' results side by side, for tokens `[1, L, _widest_input]`."""
        sizes = self.source_size, self.target_size, self.value_size
        source, target, value = (x[..., :size] for size in sizes)
        query, (key, value) = self._queries(source), self._keys_and_values(target, value)
        context = ops.repeat(value, self.head_count // self.key_value_head_count, axis=2)
        results = query, key, value, self._output(context, source)
        return ops.concatenate([ops.reshape(y, (1, x.shape[1], -1)) for y in results], axis=-1)

    @property
    def _widest_input(self) -> int:
        return max(self.source_size, self.target_size, self.value_size)

    def _then_run_hooks(self, build: Callable[..., None]) -> Callable[..., None]:
        """A subclass's `build`, then a run of its hooks, which builds the sublayers they call."""

        @functools.wraps(build)
        def build_and_run(*args: Any, **kwargs: Any) -> None:
            build(*args, **kwargs)
            with keras.name_scope(self.name, caller=self):
                self._run_hooks(ops.zeros((1, 2, self._widest_input), self.compute_dtype))

        return build_and_run
