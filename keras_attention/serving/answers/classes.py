"""A text's classes, best first."""

import tensorflow as tf

from keras_attention.serving.answers.base import Answers, Fields, Tensors
from keras_attention.text.rows import Encoded


class Classes(Answers):
    prefix = "class"

    def __call__(self, outputs: Tensors, encoded: Encoded, texts: tf.Tensor) -> Fields:
        scores = outputs.get("scores", outputs["logits"])  # A regression has only the latter.
        best = tf.math.top_k(scores, scores.shape[-1])
        names = [*self._class_names(scores.shape[-1])]
        return {"label": tf.gather(names, best.indices), "score": best.values}
