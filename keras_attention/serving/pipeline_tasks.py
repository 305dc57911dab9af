"""A `Pipeline`'s work for a task model: the export's steps, with the model on Keras's backend."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_attention import backend
from keras_attention.backend.compilation import TRACES, has_dynamic_shapes
from keras_attention.backend.types import Tensor
from keras_attention.generation import buckets
from keras_attention.generation.programs import Programs
from keras_attention.generation.runtime import CompiledRuntime
from keras_attention.models.signature import Signature
from keras_attention.serving.answers.kinds import answers_for
from keras_attention.serving.limits import Limits
from keras_attention.serving.microbatches import MicrobatchSize
from keras_attention.serving.pipeline_batches import by_length, joined
from keras_attention.serving.reading import Reader
from keras_attention.support.tensors import widen
from keras_attention.text import Tokenizer, arguments

CHUNK = MicrobatchSize(tokens=2**16, rows=1024)  # In bytes: the texts that are tokenized at once.
BATCH = MicrobatchSize(tokens=4096, rows=256, padding=1024)


def answers(
    model: keras.Model, tokenizer: Tokenizer, given: list[list[Any]]
) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Some of the texts at a time: their indices, and their answers."""
    write, columns = answers_for(model._signature(), tokenizer), arguments.text_columns(*given)
    signature = write.signature
    _check(signature, tokenizer, columns)
    options = {"in_windows": write.in_windows, "limits_bytes": True}
    read, run = (
        Reader.of(signature, tokenizer, Limits(None, None, None), **options),
        _Forward(model, signature),
    )
    for rows in by_length(tf.add_n([*map(tf.strings.length, columns)]).numpy(), CHUNK):
        own = [tf.gather(x, rows) for x in columns]
        encoded = read(own)
        inputs, wanted = read.encoder.inputs(encoded), write.wanted(encoded)
        wanted = None if wanted is None else encoded.dense(wanted, inputs["tokens"], False).numpy()
        outputs = run(inputs, encoded.tokens.row_lengths().numpy(), wanted)
        fields = write({name: tf.constant(x) for name, x in outputs.items()}, encoded, own[-1])
        lists = {
            name: x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy().tolist()
            for name, x in fields.items()
        }
        yield rows, _as_dicts(lists) if fields else [*outputs["embeddings"]]


def _check(signature: Signature, tokenizer: Tokenizer, columns: list[tf.Tensor]) -> None:
    """Refuse what could only give answers without a meaning."""
    if signature.row_inputs:
        raise ValueError(f"A Pipeline has no {min(signature.row_inputs)} to give the model.")
    if signature.answers == "span" and len(columns) == 1:
        raise ValueError("To find spans, pass the questions as texts, and the contexts as pairs.")
    if signature.answers == "masks":
        assert tokenizer.mask_token is not None
        mask = tokenizer._encoder.recipe.pieces[tokenizer.mask_token]
        if not any(mask.encode() in x for column in columns for x in column.numpy()):
            raise ValueError(f"No text holds a mask, which this tokenizer writes as {mask}.")


class _Forward:
    """Runs the model on batches of like rows. Under XLA, their sizes are buckets."""

    def __init__(self, model: keras.Model, signature: Signature) -> None:
        self._signature, self._is_compiled = signature, bool(model.jit_compile) and TRACES
        self._run: Callable[[dict[str, Tensor]], dict[str, Tensor]] = self._outputs
        programs = Programs.of(model, SimpleNamespace())
        if self._is_compiled:
            self._run = partial(CompiledRuntime(programs, 0, True).run, self._outputs)
        elif has_dynamic_shapes(jit_compile=False):
            self._run = programs.memo.setdefault("pipeline", _one_graph(self._outputs))

    def __call__(
        self, inputs: dict[str, tf.Tensor], lengths: np.ndarray, wanted: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """With `wanted` `[R,L]`, the outputs are those of its tokens alone, on one axis."""
        has_types = self._signature.token_type_count
        arrays = {k: x.numpy() for k, x in inputs.items() if has_types or k != "token_types"}
        needed = np.arange(len(lengths))
        if wanted is not None:  # One row is always run, which gives the outputs their shapes.
            needed = needed[wanted.any(axis=1)] if wanted.any() else needed[:1]
        owners, found = [], []
        for rows in (needed[x] for x in by_length(lengths[needed], BATCH)):
            count, width = len(rows), max(int(lengths[rows[0]]), 1)
            if self._is_compiled:
                count, width = buckets.bucket(count), buckets.width_bucket(width, least=16)
            batch = {name: _resized(x[rows], count, width) for name, x in arrays.items()}
            with backend.without_gradients():
                outputs = self._run(batch)
            kept: Any = (np.arange(len(rows)),) if wanted is None else wanted[rows].nonzero()
            found.append({name: ops.convert_to_numpy(x)[kept] for name, x in outputs.items()})
            owners.append(rows[kept[0]])
        places = np.argsort(np.concatenate(owners), kind="stable")
        return {name: joined([x[name] for x in found])[places] for name in found[0]}

    def _outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        result, outputs = (
            widen(self._signature.call(inputs, not self._is_compiled)),
            self._signature.outputs,
        )
        return {name: x.compute(result) for name, x in outputs.items() if x.names is None}


def _one_graph(function: Callable[[dict[str, Tensor]], Any]) -> Callable[[dict[str, Tensor]], Any]:
    """For inputs `[B,L]` of all sizes. It spares a short call most of its time."""
    traced = tf.function(function, autograph=False)

    def run(inputs: dict[str, Tensor]) -> Any:
        specs = {name: tf.TensorSpec([None, None], x.dtype) for name, x in inputs.items()}
        return traced.get_concrete_function(specs)(inputs)

    return run


def _resized(x: np.ndarray, count: int, width: int) -> Tensor:
    x = x[:, :width]
    return ops.convert_to_tensor(np.pad(x, [(0, count - len(x)), (0, width - x.shape[1])]))


def _as_dicts(fields: dict[str, Any]) -> Any:
    """From a dict of nested lists to nested lists of dicts."""
    if not isinstance(next(iter(fields.values())), list):
        return {name: x.decode() if isinstance(x, bytes) else x for name, x in fields.items()}
    return [
        _as_dicts(dict(zip(fields, x, strict=True))) for x in zip(*fields.values(), strict=True)
    ]
