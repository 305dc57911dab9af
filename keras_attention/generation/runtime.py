"""The two ways to run the stages of generation: traced into one graph, or compiled one by one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend.compilation import TRACES, State, has_dynamic_shapes, loop_while
from keras_attention.backend.types import Tensor
from keras_attention.cache.full import SAFE_MODE, CacheMode
from keras_attention.generation import buckets
from keras_attention.generation.programs import Key, Programs
from keras_attention.generation.rows import Rows, left_aligned, on_host, padded, split_last
from keras_attention.support.target_device import device_for, target_device

Stage = Callable[..., Any]  # A method. Its positional arguments are nests of tensors.


def cache_mode(jit_compile: bool) -> CacheMode:
    """For a program whose caches only generation holds. XLA writes in place of its own accord."""
    dynamic_shapes = has_dynamic_shapes(jit_compile)
    return CacheMode(not TRACES or (dynamic_shapes and device_for(None) == "cpu"), dynamic_shapes)


class Runtime:
    """Runs each stage inline, so that it becomes part of the graph that is being traced."""

    is_on_host = False  # Whether sizes are Python's numbers, and texts NumPy's arrays.

    def __init__(self, max_new_tokens: int, mode: CacheMode = SAFE_MODE) -> None:
        self.max_new_tokens, self.mode = max_new_tokens, mode
        self.memo: dict[str, Any] = {}  # For what stays true while the model is unchanged.

    def run(self, stage: Stage, *arguments: Any, reads_model: bool = True, **static: Any) -> Any:
        """`stage(*arguments, **static)`. It may get its weights as arguments, not `reads_model`."""
        return stage(*arguments, **static)

    def hold(self, cache: Any) -> Any:
        """The cache in the form that `update` takes."""
        return cache

    def read(self, held: Any) -> Any:
        return held

    def update(self, stage: Stage, held: Any, *arguments: Any, **static: Any) -> tuple[Any, Any]:
        """Run a stage that gives a new cache and a result. The old cache may be overwritten."""
        return stage(held, *arguments, **static)

    def repeat(self, condition: Callable[[Any], Tensor], body: Stage, carried: Any) -> Any:
        return loop_while(condition, body, carried)

    def split(self, text: Rows, in_chunks: bool, long_first: bool) -> tuple[Tensor, Iterator[Rows]]:
        """Each row's last token `[B]`, and the chunks of the text before it."""
        last, before = split_last(text)
        return last, iter([] if text.values.shape[1] == 1 else [before])


class CompiledRuntime(Runtime):
    """Runs each stage from Python, as a compiled program that the model keeps."""

    is_on_host = True

    def __init__(self, programs: Programs, max_new_tokens: int, jit_compile: bool) -> None:
        super().__init__(max_new_tokens, cache_mode(jit_compile))
        self.programs, self._jit_compile = programs, jit_compile
        self.memo, self._device = self.programs.memo, target_device()

    def run(self, stage: Stage, *arguments: Any, reads_model: bool = True, **static: Any) -> Any:
        def stateless(nothing: Any, *tensors: Any) -> tuple[Any, Any]:
            return nothing, stage(*tensors, **static)

        key = self._key(stage, static, reads_model)
        return self.programs.call(key, stateless, self.hold(()), *arguments)

    def hold(self, cache: Any) -> State:
        return State(cache, self._jit_compile)

    def read(self, held: State) -> Any:
        return held.read()

    def update(self, stage: Stage, held: State, *arguments: Any, **static: Any) -> tuple[Any, Any]:
        key = self._key(stage, static, reads_model=True)
        return held, self.programs.call(key, partial(stage, **static), held, *arguments)

    def _key(self, stage: Any, static: dict[str, Any], reads_model: bool) -> Key:
        options = (x.structure() if hasattr(x, "structure") else x for x in static.values())
        return Key((stage.__func__, *options), self._jit_compile, self._device, reads_model)

    def repeat(self, condition: Callable[[Any], Tensor], body: Stage, carried: Any) -> Any:
        while condition(carried):
            carried = body(carried)
        return carried

    def split(self, text: Rows, in_chunks: bool, long_first: bool) -> tuple[Tensor, Iterator[Rows]]:
        tokens, mask = left_aligned(Rows(*map(on_host, text)))
        row_count, ends = len(tokens), mask.sum(axis=1) - 1

        def chunks() -> Iterator[Rows]:
            done = 0
            while (remaining := int(ends.max()) - done) > 0:
                width = buckets.chunk_width(remaining, row_count)
                width = text.values.shape[1] if not in_chunks else width if TRACES else 256
                if long_first and not done:
                    width = buckets.first_chunk_width(remaining, row_count)
                columns = np.arange(done, done + min(width, remaining))
                chunk = Rows(tokens[:, columns], columns < ends[:, None])
                yield padded(chunk, row_count, width if TRACES else len(columns))
                done += width

        return ops.convert_to_tensor(tokens[np.arange(row_count), ends]), chunks()
