"""The two `Decoder`s of this package's models: the fast one, and the one that runs overrides."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import keras
from keras import ops

from keras_attention import backend
from keras_attention.backend.compilation import TRACES
from keras_attention.backend.types import Tensor
from keras_attention.cache import cross, full, window
from keras_attention.cache.full import Cache, StackCache
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Input
from keras_attention.generation.rows import Rows
from keras_attention.generation.runtime import Runtime
from keras_attention.layers.transformer import shared_traces
from keras_attention.layers.transformer.stacks import TransformerDecoder

Caches = list[Cache]  # One for each block.


class StackModel(Protocol):
    """What these decoders use of a `NextTokenModel`."""

    decoder: TransformerDecoder
    model_size: int
    condition_size: int | None
    input_vocabulary_sizes: dict[str, int]
    end_token: int | Sequence[int] | None
    pad_token: int | None
    max_length: int | None

    def start_decoding(
        self, prompts: Tensor, mask: Tensor, count: int, /
    ) -> tuple[Tensor, Any]: ...
    def extend(self, tokens: Tensor, cache: Any, mask: Tensor | None) -> tuple[Tensor, Any]: ...
    def decode_step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]: ...
    @property
    def _prompt_extras(self) -> tuple[str, ...]: ...
    @property
    def _prefixes(self) -> tuple[str, ...]: ...
    def _encode_prompts(
        self, prompts: Tensor, mask: Tensor, /, **extras: Any
    ) -> tuple[Tensor, Tensor | None]: ...
    def _embedding_of(self, prefix: str) -> keras.layers.Embedding: ...
    def _embed_new(
        self, tokens: Tensor, mask: Tensor | None, embeddings: Tensor | None = None
    ) -> Tensor: ...
    def _logits(self, states: Tensor) -> Tensor: ...


class _ModelDecoder(Decoder):
    def __init__(self, model: StackModel, prompt: Input, start_token: int | None) -> None:
        self._model, self.prompt, self.start_token = model, prompt, start_token
        *_, self.vocabulary_size = model.input_vocabulary_sizes.values()
        self.end_token, self.pad_token = model.end_token, model.pad_token
        self.max_length, self._runtime = model.max_length, Runtime(1)

    def _use(self, runtime: Runtime) -> None:
        self._runtime = runtime


class OverrideDecoder(_ModelDecoder):
    """Goes through the model's public `start_decoding`, `extend` and `decode_step`."""

    def start(self, prompt: Rows, decoder_prompt: Any, capacity: Tensor) -> tuple[Any, Any, Rows]:
        new_count = self._runtime.max_new_tokens if decoder_prompt is None else capacity
        tokens, cache = self._model.start_decoding(*prompt, new_count)
        text = Rows(tokens[:, None], ops.ones_like(tokens[:, None], "bool"))
        if decoder_prompt is not None:
            tokens = ops.concatenate([text.values, decoder_prompt.values[:, 1:]], axis=1)
            text = Rows(tokens, decoder_prompt.mask)
        return None, cache, text

    def prefill(self, context: None, cache: Any, chunk: Rows) -> Any:
        return self._model.extend(chunk.values, cache, chunk.mask)[1]

    def step(self, context: None, cache: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        return self._model.decode_step(tokens, cache)


class StackDecoder(_ModelDecoder):
    """The cache is that of self-attention alone. The context holds the encoder's keys and values.

    From Python, blocks that differ only in their weights are traced and compiled once.
    """

    _compiles_itself = True

    def __init__(self, model: StackModel, prompt: Input, start_token: int | None) -> None:
        super().__init__(model, prompt, start_token)
        self._stack, self._resizing = model.decoder, self
        self._prefill_empty = partial(self.prefill, is_empty=True)

    def start(self, prompt: Rows, decoder_prompt: Any, capacity: Tensor) -> tuple[Any, Any, Rows]:
        context = None if decoder_prompt is None else self._runtime.run(self._encode, prompt)
        return context, self._empty(ops.shape(prompt.values)[0], capacity), decoder_prompt or prompt

    def prefill(
        self, context: Caches | None, cache: Caches, chunk: Rows, is_empty: bool = False
    ) -> Caches:
        run, blocks = self._runtime.run, self._stack.blocks
        if (representatives := self._representatives()) is None:
            return run(self._prefill_stack, context, cache, chunk, is_empty=is_empty)
        x = run(self._embed, cache[0]["length"], chunk)
        for index, block in enumerate(blocks):
            weights, keys = shared_traces.weights_of(block), context and context[index]
            own = weights, x, chunk.mask, cache[index], keys
            # In a deep stack, a program for the last block would cost more than it saves.
            options = {"like": representatives[index], "is_last": index == len(blocks) - 1 < 12}
            x, cache[index] = run(
                self._extend_block, own, reads_model=False, **options, is_empty=is_empty
            )
        return cache

    def step(self, context: Caches | None, cache: Caches, tokens: Tensor) -> tuple[Tensor, Caches]:
        chunk = Rows(tokens[:, None], None)
        # Only XLA merges the work that the calls of a shared trace repeat.
        representatives = None if self._runtime.mode.dynamic_shapes else self._representatives()
        if representatives is None:
            x = self._model._embed_new(*chunk)
            states, extended = self._extend_stack(context, cache, x, None, {})
            return self._model._logits(states[:, 0]), extended

        beam_size = getattr(context and context[0], "beam_size", 1)

        def trace(like: int) -> Callable[..., Any]:
            return backend.traced_once(
                lambda own: self._extend_block(own, like, beam_size=beam_size)
            )

        traces = {index: trace(index) for index in set(representatives)}
        length, extended = cache[0]["length"], []
        x = self._embed(length, chunk)
        for index, block in enumerate(self._stack.blocks):
            weights, keys = shared_traces.weights_of(block), context and dict(context[index])
            own = weights, x, None, cache[index] | {"length": length}, keys
            x, new = traces[representatives[index]](own)
            extended.append(new)
        states = self._stack._normalized(self._stack.final_norm, x, None)
        return self._model._logits(states[:, 0]), extended

    def _for_beams(self, context: Caches | None, beam_size: int) -> Caches | None:
        return context and [_shared_by(beam_size, keys) for keys in context]

    # Resizing.

    def grow(self, cache: Caches, capacity: Tensor) -> Caches:
        return [*map(window.grown, cache, self._empty(0, capacity))]

    def trim_range(self, cache: Caches) -> tuple[Tensor, Tensor]:
        smallest = min(cache, key=lambda x: x["key"].shape[2])
        return window.shortest_prefix(smallest), smallest["length"]

    def trim(self, cache: Caches, rows: Tensor, lengths: Tensor, capacity: int) -> Caches:
        pairs = zip(cache, self._empty(rows.shape[0], capacity), strict=True)
        return [full.trimmed(old, like, rows, lengths) for old, like in pairs]

    # The parts.

    def _representatives(self) -> list[int] | None:
        if not (TRACES and self._runtime.is_on_host):
            return None
        if "representatives" not in (memo := self._runtime.memo):
            memo["representatives"] = shared_traces.representatives(self._stack.blocks)
        return memo["representatives"]

    def _empty(self, batch_size: Tensor, capacity: Tensor) -> Caches:
        mode = self._runtime.mode
        return [x.attention._new_cache(batch_size, capacity, mode) for x in self._stack.blocks]

    def _encode(self, prompt: Rows, **extras: Any) -> Caches:
        encoded = self._model._encode_prompts(*prompt, **extras)
        layers = (block.cross_attention for block in self._stack.blocks)
        return [x.prepare(*encoded) for x in layers if x is not None]

    def _embed(self, length: Tensor, chunk: Rows) -> Tensor:
        """The first block's input, for tokens that follow `length` `[B]` others."""
        x = self._model._embed_new(*chunk)
        return self._stack._before_blocks(x, full.Append({"length": length}, x, chunk.mask, None))

    def _extend_stack(
        self,
        context: Caches | None,
        cache: Caches,
        x: Tensor,
        mask: Tensor | None,
        extras: dict[str, Any],
        is_empty: bool = False,
    ) -> tuple[Tensor, Caches]:
        joined: StackCache = [_block_cache(y, context and context[i]) for i, y in enumerate(cache)]
        joined = self._stack._with_one_length(joined)
        mode = self._runtime.mode._replace(is_empty=is_empty)
        states, joined = self._stack._extend(x, joined, mask, None, extras, mode)
        return states, [own["attention"] for own in joined]

    def _prefill_stack(
        self, context: Caches | None, cache: Caches, chunk: Rows, is_empty: bool
    ) -> Caches:
        x = self._model._embed_new(*chunk)
        return self._extend_stack(context, cache, x, chunk.mask, {}, is_empty)[1]

    def _extend_block(
        self,
        arguments: tuple[Any, ...],
        like: int,
        is_last: bool = False,
        is_empty: bool = False,
        beam_size: int = 1,
    ) -> tuple[Tensor | None, Cache]:
        """Run the block that has these weights, through the code of block number `like`."""
        weights, x, mask, cache, keys = arguments
        block, keys = self._stack.blocks[like], keys and _shared_by(beam_size, keys)
        cache = _block_cache(cache, keys)
        mode = self._runtime.mode._replace(is_empty=is_empty)
        x, cache = shared_traces.extend_as(block, mode, weights, x, mask, cache)
        # Without the last block's output, a compiler drops all of its work but the keys and values.
        return None if is_last else x, cache


def _shared_by(beam_size: int, keys: Cache) -> Cache:
    return keys if beam_size == 1 else cross.SharedByBeams(keys, beam_size)


def _block_cache(cache: Cache, keys: Any) -> dict[str, Cache]:
    return {"attention": cache} | ({} if keys is None else {"cross_attention": keys})
