"""`Pipeline`: from texts to answers in Python. It imports TensorFlow only when it is used."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_attention.convert.huggingface import from_huggingface
from keras_attention.convert.tasks import stated_task
from keras_attention.files.hub import Folder, Location
from keras_attention.generation.generative import Generative
from keras_attention.models.signature import HasSignature
from keras_attention.support.progress import Progress
from keras_attention.text import Tokenizer

_OF_THE_HUB = "revision", "subfolder", "token", "cache_dir"


class Pipeline:
    """A model and its tokenizer, which give the answers that their export gives.

    Calling it, as `pipeline(texts, pairs=None, **generate_arguments)`, gives a list with an answer
    for each text. `texts` is a list, an array or a pandas column. They are batched by length, and
    long work shows its progress. A start or an end counts the characters of the text.

    | Model | One answer |
    |---|---|
    | `Classifier` | A list of `{"label", "score"}`, best first |
    | `TokenClassifier` | A list of `{"label", "text", "start", "end", "score"}` |
    | `SpanExtractor`, with the contexts as `pairs` | `{"text", "start", "end", "score"}` |
    | `SentenceEncoder` | A NumPy vector |
    | `MaskedLanguageModel` | For each mask, a list of five `{"text", "score"}`, best first |
    | One that generates, from texts, conversations or sound at 16 kHz | `{"text", "score"}` |

    Args:
        model: a task model, or one that generates.
        tokenizer: that of its checkpoint.

    Example:
        >>> ner = ka.Pipeline.from_huggingface("dslim/bert-base-NER")  # doctest: +SKIP
        >>> [x["text"] for x in ner(["Ada flew to Oslo."])[0]]  # doctest: +SKIP
        ['Ada', 'Oslo']
    """

    def __init__(self, model: keras.Model, tokenizer: Tokenizer) -> None:
        from keras_attention.serving import texts

        is_task = isinstance(model, HasSignature) and model._signature().answers
        if not (is_task or isinstance(model, Generative)):
            raise ValueError(
                "model must be a task model or one that generates. Give a backbone a head, with "
                f"task= in from_huggingface. Received a {type(model).__name__}."
            )
        if not model.built:
            raise ValueError(f"This {type(model).__name__} has no weights yet: build it first.")
        self.model, self.tokenizer = model, tokenizer
        texts.check(model._signature() if is_task else model._checked_decoder(), tokenizer)

    @classmethod
    def from_huggingface(
        cls,
        name_or_directory: Location,
        task: str | None = None,
        *,
        max_length: int | None = None,
        **options: Any,
    ) -> "Pipeline":
        """Load a checkpoint and its tokenizer, with the `huggingface` and `text` extras.

        Args:
            name_or_directory, options: as in `ka.from_huggingface`.
            task: as there. By default it is the one that the checkpoint was saved for.
            max_length: as in `Tokenizer.from_huggingface`.
        """
        hub = {name: options.get(name) for name in _OF_THE_HUB}
        tokenizer = Tokenizer.from_huggingface(name_or_directory, max_length=max_length, **hub)
        task = task or stated_task(Folder(name_or_directory, *hub.values()))
        return cls(from_huggingface(name_or_directory, task=task, **options), tokenizer)

    def __call__(self, texts: Any, pairs: Any = None, **generate_arguments: Any) -> list[Any]:
        import tensorflow as tf

        from keras_attention.serving import pipeline_generation, pipeline_tasks

        columns = [_as_list("texts", texts), *([] if pairs is None else [_as_list("pairs", pairs)])]
        if len(columns[0]) != len(columns[-1]):
            raise ValueError(
                "Each text needs one pair: repeat a context that several questions share. "
                f"Received {len(columns[0])} and {len(columns[-1])}."
            )
        generates = isinstance(self.model, Generative)
        if generate_arguments and not generates:
            raise ValueError(
                f"{min(generate_arguments)} has no effect: keywords go to generate, which a "
                f"{type(self.model).__name__} does not have. A Pipeline chooses its own batches."
            )
        answer = pipeline_generation.answers if generates else pipeline_tasks.answers
        found: list[Any] = [None] * len(columns[0])
        batches = answer(self.model, self.tokenizer, columns, **generate_arguments) if found else ()
        with Progress("Pipeline") as progress:
            done, progress.status = 0, f"0 of {len(found):,} done"
            try:
                for indices, answers in batches:
                    for index, each in zip(indices, answers, strict=True):
                        found[index] = each
                    done += len(answers)
                    progress.status = f"{done:,} of {len(found):,} done"
            except tf.errors.InvalidArgumentError as error:  # A check that an export shares.
                raise ValueError(error.message.rpartition("Summarized data: ")[2]) from error
        return found


def _as_list(name: str, given: Any) -> list[Any]:
    is_table = hasattr(given, "columns")  # Its items would be the names of its columns.
    is_single = not hasattr(given, "__iter__") or getattr(given, "shape", None) == ()
    if isinstance(given, str | bytes | Mapping | set) or is_table or is_single:
        raise ValueError(
            f"{name} must be a list, an array or one column: put a single one in a list. "
            f"Received a {type(given).__name__}."
        )
    return [*(np.asarray(given) if hasattr(given, "__array__") else given)]
