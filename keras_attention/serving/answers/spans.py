"""The best span of a context, over all of its windows."""

import tensorflow as tf

from keras_attention.serving.answers.base import Answers, Fields, Tensors
from keras_attention.serving.answers.words import words_of
from keras_attention.text.rows import Encoded
from keras_attention.text.strings import begins_a_run

LONGEST = 30  # tokens, as in BERT's evaluation on SQuAD
_NEVER = -1e30


class Spans(Answers):
    """Windows compete by their logits, since a softmax makes even one without the answer sure."""

    prefix, in_windows = "span", True

    def __call__(self, outputs: Tensors, encoded: Encoded, texts: tf.Tensor) -> Fields:
        logits, found = outputs["logits"], words_of(self.tokenizer, encoded, texts)
        words = tf.gather(tf.pad(found.of_tokens + 1, [[1, 0]]), encoded.places + 1)  # 0 for none
        words = tf.pad(encoded.dense(words, like=logits[:, 0]), [[0, 0], [0, LONGEST]])
        logits = tf.pad(logits, [[0, 0], [0, 0], [0, LONGEST]], constant_values=_NEVER)
        is_valid = tf.gather(tf.pad(~found.is_blank, [[1, 0]]), words)[:, None]

        starts, ends = tf.unstack(tf.where(is_valid, logits, _NEVER), 2, axis=1)
        runs = tf.range(tf.shape(starts)[1] - LONGEST + 1)[:, None] + tf.range(LONGEST)
        reached = tf.gather(ends, runs, axis=1)  # [R, L + 1, LONGEST]
        sums = starts[:, : tf.shape(runs)[0]] + tf.reduce_max(reached, axis=2)
        best, first = tf.reduce_max(sums, axis=1), tf.argmax(sums, axis=1)
        last = first + tf.argmax(tf.gather(reached, first, batch_dims=1), axis=1)
        # As in transformers, a row's first token, which stands for no answer, takes its share.
        shares = tf.where((words[:, None] > 0) | (tf.range(tf.shape(words)[1]) < 1), logits, _NEVER)
        score = tf.exp(best - tf.reduce_sum(tf.reduce_logsumexp(shares, axis=2), axis=1))

        owners, count = encoded.text_index, tf.size(texts)
        is_best = best >= tf.gather(tf.math.segment_max(best, owners), owners)
        rows = tf.where(is_best & (best > _NEVER / 2))[:, 0]
        rows = rows[begins_a_run(tf.gather(owners, rows))]
        bounds = (tf.gather(tf.gather(words, x, batch_dims=1), rows) - 1 for x in (first, last))
        fields = found.cut(*bounds) | {"score": tf.gather(score, rows)}
        # A context without a word gets the empty text.
        places = tf.gather(owners, rows)[:, None]
        return {
            name: tf.tensor_scatter_nd_update(tf.zeros([count], x.dtype), places, x)
            for name, x in fields.items()
        }
