"""`pack`: uneven examples as full rows of one shape, with document ids."""

from collections.abc import Callable, Mapping
from typing import Any

from keras_attention.generation.inputs import with_our_token_names
from keras_attention.support import checks


def pack(dataset: Any, length: int, encoder_length: int | None = None) -> Any:
    """Put several examples in each row, so that XLA compiles one shape and meets little padding.

    Each example is a document of its row, whole and in one piece. The rest of a row has the token 0
    and the label -100, and is a document of its own. Examples change places within runs of 1,024.

    Args:
        dataset: a `tf.data.Dataset` of unbatched `(inputs, labels)`, perhaps with a
            `sample_weight`. The inputs are tokens `[L]`; or a dict of `tokens` and others such as
            `token_types`, each `[L]`; or a dict of `encoder_tokens` and `decoder_tokens`. Tokens at
            which a padding mask in that dict is False are left out. The labels are integers `[L]`,
            shifted already. A weight is a scalar or `[L]`.
        length: the tokens in a row; for a `Seq2SeqTransformer`, the decoder's. A longer example is
            an error when the dataset reaches it.
        encoder_length: the encoder's tokens in a row; by default `length`.

    Returns:
        A dataset of rows, ready to be batched. Its inputs are a dict with `document_ids`,
        or `encoder_document_ids` and `decoder_document_ids`.

    Example:
        >>> import tensorflow as tf
        >>> texts = tf.data.Dataset.range(3, 6).map(lambda count: tf.range(1, count + 1))
        >>> rows = ka.pack(texts.map(lambda text: (text[:-1], text[1:])), length=5)
        >>> [inputs["tokens"].tolist() for inputs, labels in rows.as_numpy_iterator()]
        [[1, 2, 1, 2, 3], [1, 2, 3, 4, 0]]
    """
    from keras_attention.training.packed_rows import mapped, packed

    if not hasattr(dataset, "ragged_batch"):
        raise ValueError(f"dataset must be a tf.data.Dataset. Received {type(dataset).__name__}.")
    spec = dataset.element_spec
    if not (isinstance(spec, tuple) and len(spec) in (2, 3)):
        raise ValueError(
            f"dataset must give (inputs, labels), or those and a sample_weight. Received {spec}."
        )
    lengths = _lengths(spec[0], length, encoder_length)
    rows = packed(mapped(dataset, _on_inputs(_by_name)), lengths)
    if len(lengths) > 1 or not isinstance(spec[0], Mapping):
        return rows
    # A model drops the types that it has no use for only under Hugging Face's names.
    given = dict(zip(_by_name(spec[0]), spec[0], strict=True))
    return mapped(rows, _on_inputs(lambda inputs: {given.get(k, k): x for k, x in inputs.items()}))


def _on_inputs(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda inputs, *others: (function(inputs), *others)


def _by_name(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        return {"tokens": inputs}
    is_pair = any(name.startswith(("encoder_", "decoder_")) for name in inputs)
    return with_our_token_names(inputs, "encoder_" if is_pair else "", has_types=not is_pair)


def _lengths(inputs: Any, length: int, encoder_length: int | None) -> dict[str, int]:
    """The length of a row for each prefix of the inputs' names. The labels go with the last."""
    names, length = list(_by_name(inputs)), checks.count("length", length)
    encoder_length = checks.optional_count("encoder_length", encoder_length)
    is_pair = {"encoder_tokens", "decoder_tokens"} <= set(names)
    lengths = (
        {"encoder_": encoder_length or length, "decoder_": length} if is_pair else {"": length}
    )
    if not (is_pair or "tokens" in names) or not all(x.startswith(tuple(lengths)) for x in names):
        raise ValueError(
            "The inputs must have tokens, or else encoder_tokens and decoder_tokens and only names "
            f"with those prefixes. Received {names}."
        )
    if "attention_mask" in names:
        raise ValueError(
            "Beside tokens, the padding mask is named padding_mask, not attention_mask."
        )
    if any(name.endswith("document_ids") for name in names):
        raise ValueError("pack makes the document ids, but the inputs have some already.")
    if encoder_length and not is_pair:
        raise ValueError(
            f"encoder_length needs encoder_tokens and decoder_tokens. Received {names}."
        )
    return lengths
