"""The likeliest tokens for each mask. No other position gets logits."""

import dataclasses

import tensorflow as tf
from keras import ops

from keras_attention import backend
from keras_attention.models.signature import Output, Signature
from keras_attention.serving.answers.base import Answers, Fields, Tensors, for_each_text
from keras_attention.text import Tokenizer, arguments
from keras_attention.text.rows import Encoded
from keras_attention.text.strings import begins_a_run

CANDIDATE_COUNT = 5
CHUNK = 256  # The masks whose logits exist at once.


class Masks(Answers):
    prefix, in_windows, keeps_outputs, width = "mask", True, False, 32

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        if tokenizer.mask_token is None:
            raise ValueError("A MaskedLanguageModel needs a tokenizer with a mask token.")
        assert signature.in_two is not None
        states, self._logits = signature.in_two
        own = dataclasses.replace(signature, call=states, outputs={"states": Output()})
        super().__init__(own, tokenizer)

    def wanted(self, encoded: Encoded) -> tf.Tensor:
        # Every window repeats the first text of a pair.
        is_first = begins_a_run(encoded.text_index)
        is_once = (encoded.places < 0) & tf.gather(is_first, encoded.tokens.value_rowids())
        is_mask = tf.equal(encoded.tokens.values, self.tokenizer.mask_token)
        return is_mask & (encoded.is_own | is_once)

    def __call__(self, outputs: Tensors, encoded: Encoded, texts: tf.Tensor) -> Fields:
        states, is_mask = outputs["states"], self.wanted(encoded)
        if states.shape.rank == 3:
            states = states[encoded.dense(is_mask, states[:, :, 0], False)]
        scores, tokens = self._best(states)
        written = self.tokenizer._decoder(tf.reshape(tokens, [-1, 1]), None)
        text = tf.reshape(tf.strings.strip(written), [-1, CANDIDATE_COUNT])
        return for_each_text({"text": text, "score": scores}, encoded.owners[is_mask], texts)

    def _best(self, states: tf.Tensor) -> list[tf.Tensor]:
        def add_chunk(*found: tf.Tensor) -> list[tf.Tensor]:
            done = tf.shape(found[0])[0]
            with backend.without_gradients():
                logits = self._logits(arguments.for_the_backend(states[done : done + CHUNK]))
            logits = logits if isinstance(logits, tf.Tensor) else ops.convert_to_numpy(logits)
            best = tf.math.top_k(tf.nn.softmax(tf.cast(logits, tf.float32)), CANDIDATE_COUNT)
            return [tf.concat(pair, 0) for pair in zip(found, best, strict=True)]

        return tf.while_loop(
            lambda scores, _: tf.shape(scores)[0] < tf.shape(states)[0],
            add_chunk,
            [tf.zeros([0, CANDIDATE_COUNT], dtype) for dtype in (tf.float32, tf.int32)],
            [tf.TensorShape([None, CANDIDATE_COUNT])] * 2,
        )
