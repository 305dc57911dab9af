"""A recurrent decoder that attends to an encoder's output at every step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.scan import Tensors, scan
from keras_attention.backend.types import Shape, Tensor
from keras_attention.core.arguments import check_padding
from keras_attention.core.recording import attending, is_recording, record, recording
from keras_attention.layers.base import Attention, refuse_bypassed_call
from keras_attention.layers.soft.attention import GlobalSoftAttention, check_soft_attention
from keras_attention.support import checks, sublayers
from keras_attention.support.configured import register
from keras_attention.support.keras_masks import padding_of, with_mask
from keras_attention.support.overrides import Shortcut
from keras_attention.support.tensors import for_batch, wide_dtype, zero_rows

Cache: TypeAlias = dict[str, Any]


@register
class AttentionDecoder(Attention):
    """Runs an RNN cell along `x`; at each step the cell's output is a query over `memory`.

    This is global attention with input feeding (https://arxiv.org/abs/1508.04025):

        query, state = cell([x[t], context], state)
        context = attention(query, memory, memory)
        output[t] = [query, context]

    The first context is zero. A padded step changes nothing, and its output is zero. The work on
    the keys is done once, before the loop. `attention_weights` gives the alignments, `[B,N,F,T]`,
    in which N is 1 unless the attention has heads.

    Args:
        cell: any Keras RNN cell, or a list of cells to stack.
        attention: any soft attention over axis 1. Its `query_size` is the cell's output size.
            Both layers are used as they are, not cloned.

    Call arguments:
        x: `[B,F,D]`, such as the embeddings of the tokens so far.
        memory: `[B,T,key_size]`, such as an encoder's output.
        initial_state: a tensor or a list of them, one for each entry of the cell's `state_size`.
            By default the cell's own initial state.
        mask, memory_mask: `[B,F]` and `[B,T]`, True at real tokens; by default the Keras masks.
        training: whether the cell's dropout acts.

    Example:
        >>> attention = ka.GeneralizedDotProductSoftAttention(query_size=8, key_size=5)
        >>> decoder = ka.AttentionDecoder(keras.layers.LSTMCell(8), attention)
        >>> x, memory = np.ones((2, 3, 4), "float32"), np.ones((2, 7, 5), "float32")
        >>> tuple(decoder(x, memory).shape), tuple(decoder.attention_weights(x, memory).shape)
        ((2, 3, 13), (2, 1, 3, 7))
        >>> output, cache = decoder.extend(x[:, :1], decoder.new_cache(memory))
    """

    sequences = ("x", "memory")
    _has_builtin_call = Shortcut("__call__", "call")
    _has_builtin_extend = Shortcut("extend")

    def __init__(self, cell: Any, attention: GlobalSoftAttention, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        cells = list(cell) if isinstance(cell, list | tuple) else [cell]
        if not cells or not all(map(_is_cell, cells)):
            raise ValueError(
                "cell must be an RNN cell, such as keras.layers.LSTMCell, or a list of them. "
                f"Received {cell!r}."
            )
        check_soft_attention("attention", attention)
        if attention.axis not in (1, -2):
            raise ValueError(
                f"attention must be over axis 1, memory's time. Received axis={attention.axis}."
            )
        if len(cells) > 1:
            self.cell = keras.layers.StackedRNNCells(cells, dtype=self.dtype_policy, name="cells")
        else:
            self.cell = cells[0]
        self.attention = attention
        sublayers.pass_down_freezing(self)

        query_size = getattr(self.cell, "output_size", None) or self._state_sizes[0]
        if query_size != attention.query_size:
            raise ValueError(
                f"attention's query_size must be the cell's output size, {query_size}. "
                f"Received query_size={attention.query_size}."
            )
        query, memory = self._symbolic_step()
        self.context_size = attention.compute_output_spec(query, memory, memory).shape[-1]
        self.output_size = query_size + self.context_size

    def build(self, x_shape: Shape, memory_shape: Shape | None = None) -> None:
        if x_shape[-1] is None:
            raise ValueError(f"x must be [B, F, D] with a known D. Received x.shape={x_shape}.")
        self.input_size = x_shape[-1]
        if not self.cell.built:
            self.cell.build((None, self.input_size + self.context_size))
            self.cell.built = True
        self._build_attention()

    def call(
        self,
        x: Tensor,
        memory: Tensor,
        *,
        initial_state: Any = None,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        given_mask = padding_of(x, mask)
        x, mask = for_batch(x, memory), for_batch(given_mask, memory)
        self._check_steps(x, mask, memory.shape[0])
        cache = self.new_cache(memory, memory_mask, initial_state=initial_state)
        weights_shape = (*ops.shape(memory)[:2], self._head_count) if is_recording() else None
        with attending(self):
            outputs, _ = self._run(x, cache, mask, bool(training), weights_shape)
        record(self, lambda: ops.transpose(outputs[1], (0, 3, 1, 2)))
        return outputs[0] if mask is given_mask else with_mask(outputs[0], mask)

    @backend.untransformed
    def new_cache(
        self, memory: Tensor, memory_mask: Tensor | None = None, *, initial_state: Any = None
    ) -> Cache:
        """What `extend` starts from. It does not grow, so unlike a Transformer's it needs no size.

        The arguments are those of a call. Every tensor in the cache has the batch on axis 0.
        """
        memory, memory_mask = self.sequence(memory, memory_mask)
        self._check_memory(memory, memory_mask, initial_state)
        self._build_attention()
        batch = ops.shape(memory)[0]
        if initial_state is None and hasattr(self.cell, "get_initial_state"):
            initial_state = self.cell.get_initial_state(batch_size=batch)
        elif initial_state is None:
            initial_state = [ops.zeros((batch, size)) for size in self._state_sizes]
        state = [ops.cast(part, self.compute_dtype) for part in keras.tree.flatten(initial_state)]
        return {
            "state": state,
            "context": ops.zeros((batch, self.context_size), self.compute_dtype),
            "memory": self.attention.prepare(memory, memory, memory_mask),
        }

    @backend.untransformed
    def extend(self, x: Tensor, cache: Cache, mask: Tensor | None = None) -> tuple[Tensor, Cache]:
        """The output for the new steps `x`, `[B,F,D]`, and the cache after them."""
        refuse_bypassed_call(self, "extend", self._has_builtin_extend)
        if not (isinstance(cache, dict) and set(cache) == {"state", "context", "memory"}):
            raise ValueError(
                f"cache must come from this layer's new_cache. Received {type(cache)}."
            )
        x, mask = self.sequence(x, mask)
        self._check_steps(x, mask, cache["context"].shape[0])
        if not self.built:
            self.build(tuple(x.shape))
        outputs, cache = self._run(x, cache, mask, training=False, shape=None)
        return outputs[0], cache

    def _run(
        self, x: Tensor, cache: Cache, mask: Tensor | None, training: bool, shape: Shape | None
    ) -> tuple[Tensors, Cache]:
        """The outputs, the weights `[B,F,T,N]` if one step's `shape` is given, and the cache."""
        dtype, batch = self.compute_dtype, ops.shape(x)[0]
        blanks = [ops.zeros((batch, self.output_size), dtype)]
        if shape is not None:
            blanks.append(ops.zeros(shape, wide_dtype(dtype)))

        def step(before: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
            context, *state = before
            inputs = ops.concatenate([slices[0], context], -1)
            query, state = self._call_cell(inputs, state, training)
            with recording(enabled=shape is not None) as records:
                context = ops.cast(self.attention.read(query, cache["memory"]), dtype)
            after, outputs = [context, *state], [ops.concatenate([query, context], -1)]
            if shape is not None:
                outputs.append(ops.cast(ops.reshape(records[-1][1], shape), wide_dtype(dtype)))
            if mask is not None:
                real = slices[1][:, None]
                after = [ops.where(real, new, old) for new, old in zip(after, before, strict=True)]
            return after, outputs

        x = zero_rows(ops.cast(x, dtype), mask)  # Padding may hold NaN.
        start = [cache["context"], *cache["state"]]
        weights = set(map(id, self.weights))
        seeds = [v for v in self.variables if id(v) not in weights] if training else []
        with self._one_dropout_mask(cache["state"], training):
            end, outputs = scan(step, start, [x] if mask is None else [x, mask], blanks, seeds)
        outputs = [zero_rows(output, mask) for output in outputs]
        return outputs, {**cache, "context": end[0], "state": end[1:]}

    def _call_cell(self, x: Tensor, state: Tensors, training: bool) -> tuple[Tensor, Tensors]:
        sizes = self.cell.state_size
        nested = keras.tree.pack_sequence_as(sizes, state) if keras.tree.is_nested(sizes) else state
        results = keras.tree.flatten(self.cell(x, nested, training=training))
        output, *state = (ops.cast(y, self.compute_dtype) for y in results)
        return output, state

    @contextmanager
    def _one_dropout_mask(self, state: Tensors, training: bool) -> Iterator[None]:
        """Keras's cells keep the masks of their first step: draw them outside the loop, once."""
        cells = [
            cell
            for cell in sublayers.all_layers(self.cell)
            if hasattr(cell, "reset_dropout_mask") and (cell.dropout or cell.recurrent_dropout)
        ]

        def reset() -> None:
            for cell in cells:
                cell.reset_dropout_mask()
                cell.reset_recurrent_dropout_mask()

        reset()
        if cells:
            x = ops.zeros((ops.shape(state[0])[0], self.input_size + self.context_size))
            # SimpleRNNCell draws even outside training, where no variable may change.
            values = [(variable, variable.value) for variable in self.cell.variables]
            with nullcontext() if training else keras.StatelessScope(values):
                self._call_cell(x, state, training)
        try:
            yield
        finally:
            reset()

    # Static shapes.

    @property
    def _state_sizes(self) -> list[int]:
        return keras.tree.flatten(self.cell.state_size)

    @property
    def _head_count(self) -> int:
        heads: Any = self.attention._weights_shape(*self._symbolic_step())[2:]
        return math.prod(heads)

    def _symbolic_step(self) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        shapes = (None, self.attention.query_size), (None, None, self.attention.key_size)
        query, memory = (keras.KerasTensor(shape, self.attention.compute_dtype) for shape in shapes)
        return query, memory

    def _build_attention(self) -> None:
        if not self.attention.built:  # A symbolic call builds a user's subclass too.
            query, memory = self._symbolic_step()
            self.attention(query, memory, memory)

    def _normalize(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict]:
        if (state := kwargs.get("initial_state")) is not None:
            kwargs["initial_state"] = [self._as_input(part) for part in keras.tree.flatten(state)]
        return super()._normalize(args, kwargs)

    def _check_steps(self, x: Tensor, mask: Tensor | None, batch: int | None) -> None:
        checks.shape("x", x, "B, F, D", (batch, None, self.input_size if self.built else None))
        check_padding("mask", mask, "B, F", x.shape[:2])

    def _check_memory(self, memory: Tensor, mask: Tensor | None, initial_state: Any) -> None:
        checks.shape("memory", memory, "B, T, key_size", (None, None, self.attention.key_size))
        check_padding("memory_mask", mask, "B, T", memory.shape[:2])
        if initial_state is None:
            return
        parts, sizes = keras.tree.flatten(initial_state), self._state_sizes
        if len(parts) != len(sizes):
            raise ValueError(
                f"initial_state must have a tensor for each of the cell's state sizes, {sizes}. "
                f"Received {len(parts)}."
            )
        for part, size in zip(parts, sizes, strict=True):
            checks.shape("initial_state", part, "B, state_size", (memory.shape[0], size))

    def _weights_shape(self, x: Tensor, memory: Tensor, **_: Any) -> Shape:
        return memory.shape[0], self._head_count, x.shape[1], memory.shape[1]

    def compute_output_spec(self, x: Tensor, memory: Tensor, **given: Any) -> keras.KerasTensor:
        x = for_batch(x, memory)
        self._check_steps(x, given.get("mask"), memory.shape[0])
        self._check_memory(memory, given.get("memory_mask"), given.get("initial_state"))
        return keras.KerasTensor((*x.shape[:2], self.output_size), self.compute_dtype)


def _is_cell(cell: Any) -> bool:
    is_layer = isinstance(cell, keras.Layer) and not isinstance(cell, keras.layers.RNN)
    return is_layer and hasattr(cell, "state_size")
