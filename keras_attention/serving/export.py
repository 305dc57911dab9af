"""The one public function of serving."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import keras

from keras_attention import backend
from keras_attention.core.paths.kernels.trial import only_proven
from keras_attention.decoding.plan import Rules, StopSequences, StopTokens
from keras_attention.decoding.strategy import Strategy
from keras_attention.generation.defaults import checked_defaults
from keras_attention.generation.generative import Generative
from keras_attention.models.signature import HasSignature
from keras_attention.serving.versions import new_version
from keras_attention.support import checks
from keras_attention.support.progress import Progress
from keras_attention.support.target_device import tuned_for
from keras_attention.text import Tokenizer

Limit: TypeAlias = int | Literal["auto"] | None
_OF_GENERATION = "strategy", "stop_tokens", "stop_sequences", "rules", "decoder_prompt"


def export_saved_model(
    model: keras.Model,
    base_path: str | os.PathLike[str],
    *,
    tokenizer: Tokenizer | None = None,
    pairs: bool = False,
    chat: bool = False,
    max_answers: int | None = None,
    input_signature: Any = None,
    max_new_tokens: int | None = None,
    strategy: Strategy | None = None,
    stop_tokens: StopTokens = None,
    stop_sequences: StopSequences = None,
    rules: Rules = None,
    decoder_prompt: Any = None,
    request_settings: Sequence[str] = (),
    max_rows: Limit = "auto",
    max_tokens: Limit = "auto",
    max_length: Limit = "auto",
    preprocess: Callable[[Any], Any] | None = None,
    postprocess: Callable[[Any], Any] | None = None,
    warmup_requests: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    version: int | None = None,
    jit_compile: bool = False,
    device: str = "cpu",
) -> str:
    """Write a model as the next version under `base_path`, for TF Serving with its default flags.

    This library's models get these signatures. Tokens are int32, padded on the right with anything:

    - `serving_default`: `tokens [B, T]`, `lengths [B]` -> `logits`, or a `TokenEncoder`'s `states`.
      A `Seq2SeqTransformer` takes `encoder_` and `decoder_` of each. A `SentenceEncoder` gives
      `embeddings`. A classifier adds its probabilities as `scores`, and if it has `class_names`,
      the likeliest one as `labels`. For a multi-label one, `labels` `[B, C]` names each class
      whose probability is above 0.5, and holds "" for the others.
    - `generate`, if `max_new_tokens` is given: `tokens`, `lengths` -> `tokens`, `lengths`,
      `scores`.
    - `sample`, if the strategy is `Sample`: the same, with `temperature`, `top_k` (0 keeps all),
      `top_p` and `seed`, each `[B]`, as further inputs.

    A model with a `condition_size` also takes `condition` `[B, C]` in each of them.

    A model over an `ImageEncoder` takes `images` `[B, height, width, C]` of its `image_size`
    in place of `tokens` and `lengths`; `input_signature` may name another size, or leave it free.
    A `SpeechToText` takes `samples` `[B, S]` at 16 kHz in place of the first `tokens`, and works
    out its `log_mel` in the graph.

    Any other Keras model gets `serving_default`, from its inputs to its outputs, at any batch size.
    A `ka.Generative` one gets `generate` and `sample`, which take its decoder's `prompt`, and
    beside them a `serving_default` only if `input_signature` describes the model's input.

    `preprocess` and `postprocess` are written in TensorFlow, and run in the server. They wrap
    `generate` and `sample` if there are any, and otherwise `serving_default`. The lookup tables and
    variables that they use, which are made outside them, are found and saved.

    Args:
        model: A built Keras model, on the TensorFlow backend.
        base_path: A local folder, which the server gets as `--model_base_path`.
        tokenizer: Makes the signatures that `preprocess` would wrap take `text` `[B]`. Those that
            generate then add `text`, and those that answer for each token `tokens` and `lengths`.
            A task model adds the answers of a `ka.Pipeline`, with `class_`, `entity_`, `span_` or
            `mask_` before each field's name. A prompt is read whole or refused, but an encoder's
            is cut to a `max_length` that you gave the tokenizer. Entities, spans and masks are
            sought in the whole text. Any other text is cut to the tokenizer's length.
        pairs: Whether a row has two texts. It adds the input `text_pair`, or without a tokenizer
            `token_types` `[B, T]`.
        chat: Whether `generate` and `sample` take conversations in place of `text`: `roles` and
            `contents` `[B, M]`, as in `Tokenizer.chat`.
        max_answers: The width of the outputs that list a text's entities or masks. A text with
            more is refused. By default it is 512 for entities and 32 for masks.
        input_signature: A `tf.TensorSpec`, or a list or dict of them, for the input of `preprocess`
            if there is one, and otherwise of the model. A key or a spec's name names the input.
            For `preprocess` the default is one string for each row, named `text`. Subclassed
            models other than this library's have no default.
        max_new_tokens, strategy, stop_tokens, stop_sequences, rules: As in `model.generate`, so
            all but the first come from the model's `generation_defaults` unless they are given.
        decoder_prompt: As in `model.generate`, with one row for all requests.
        request_settings: Names that become inputs `[B]` of `generate` and `sample`, so that each
            row has its own: `"max_new_tokens"`, up to the export's; `Sample`'s `"seed"`,
            `"temperature"`, `"top_k"`, `"top_p"` and `"repetition_penalty"`; `Beam`'s
            `"length_penalty"`; a language model's `"prefix_lengths"`; and `"decoder_prompt"`,
            `[B, P]` with `decoder_prompt_lengths`.
        max_rows: A request with more rows is refused before any work. `"auto"` is 1,024, and None
            lifts this limit or one of the next two. An answer is always at most 512 MB.
        max_tokens: So is one with more real tokens, counting the new ones that it may get. Images
            and sound count as the encoder's states. `"auto"` is 262,144.
        max_length: So is one with a longer row, counting its new tokens. `"auto"` is the most
            positions that the model or its checkpoint states, or else 32,768.
        preprocess: From the request to the model's input. For this library's models it returns
            tokens as a `tf.RaggedTensor`, or a dict of the inputs named above, in which ragged
            tokens need no lengths.
        postprocess: From the outputs, which for this library's models are the dict above, to a
            dict of dense tensors with the batch on axis 0. A lone tensor is named `output`.
        warmup_requests: For each signature's name, a list of requests, each a dict of inputs. The
            server runs them before it takes traffic. By default each signature gets a made-up one.
            `{}` writes none.
        version: The version's number, which must be free. By default, the highest so far plus one.
        jit_compile: Whether to compile the model with XLA, which the server must then have enabled.
        device: Where the server runs, as in `ka.tuned_for`. The export is fastest there, and runs
            anywhere. The exception is a 16-bit model with `"gpu"` and `jit_compile`, which holds
            cuDNN's attention if that passes a trial on this machine's GPU, and then needs a GPU.

    Returns:
        The new version's folder. It appears whole or not at all.

    Example:
        >>> import tensorflow as tf
        >>> letters = keras.layers.StringLookup(vocabulary=list("abc"), mask_token="")
        >>> sounds = tf.constant(["", "", "", "AH", "B", "K"])  # Padding, start and end come first.
        >>> def read(text):
        ...     return letters(tf.strings.unicode_split(text, "UTF-8"))
        >>> def write(outputs):
        ...     joined = tf.strings.reduce_join(tf.gather(sounds, outputs["tokens"]), 1, False, " ")
        ...     return {"phonemes": tf.strings.strip(joined), "scores": outputs["scores"]}
        >>> model = ka.Seq2SeqTransformer(5, 6, model_size=8, head_count=2, layer_count=1)
        >>> ka.export_saved_model(
        ...     model, "pronounce", max_new_tokens=4, preprocess=read, postprocess=write
        ... )
        'pronounce/1'
        >>> served = tf.saved_model.load("pronounce/1")
        >>> served.signatures["generate"](text=tf.constant(["cab", "a"]))["phonemes"].shape
        TensorShape([2])
    """
    if not backend.EXPORTS_SAVED_MODELS:
        raise ValueError(
            f"export_saved_model needs the tensorflow backend, not {backend.NAME}. Save the "
            "model as a .keras file, and load and export it with KERAS_BACKEND=tensorflow."
        )
    from keras_attention.serving import resources, saved_model, signatures, texts, warmup
    from keras_attention.serving.generating import Generating
    from keras_attention.serving.int8_weights import FloatWeights
    from keras_attention.serving.limits import Limits

    if not isinstance(model, keras.Layer) or not model.built:
        raise ValueError(f"model must be a built Keras model: call or fit it. Received {model!r}.")
    if not isinstance(jit_compile, bool):
        raise ValueError(f"jit_compile must be True or False. Received {jit_compile!r}.")
    version = checks.optional_count("version", version, 0)
    options = {name: x for name, x in locals().items() if name in _OF_GENERATION and x is not None}
    options |= {"request_settings": request_settings} if request_settings else {}
    signature = model._signature() if isinstance(model, HasSignature) else None
    limits_within = partial(Limits.of, model, max_rows, max_tokens, max_length)
    limits, generates = limits_within(signature.max_length if signature else None), None
    inputs = signature.inputs if signature else {}
    if max_new_tokens is None:
        if options:
            raise ValueError(f"{min(options)} needs max_new_tokens. Received max_new_tokens=None.")
    elif isinstance(model, Generative):
        decoder, defaults = model._checked_decoder(), checked_defaults(model.generation_defaults)
        generates = Generating.of(decoder, max_new_tokens, options, defaults, limits_within)
        inputs = dict(generates.inputs)
    else:
        raise ValueError(
            "max_new_tokens needs a model that generates: a LanguageModel, Seq2SeqTransformer, "
            f"SpeechToText or ka.Generative. Received a {type(model).__name__}."
        )
    if tokenizer is not None:
        served = generates.decoder if generates else signature
        texts.check(served, tokenizer, preprocess=preprocess, input_signature=input_signature)
    has_types = signature and signature.token_type_count and not (preprocess or input_signature)
    if checks.choice("pairs", pairs, False, True) and tokenizer is None and not has_types:
        raise ValueError("pairs needs a tokenizer, or a model with token types and no preprocess.")
    reads_text = generates and generates.decoder.prompt.is_text
    if pairs and generates and tokenizer and (chat or not reads_text):
        raise ValueError("pairs go with texts, not with conversations or sound.")
    if checks.choice("chat", chat, False, True) and not (tokenizer and reads_text):
        raise ValueError("chat needs a tokenizer, and max_new_tokens for a model that reads text.")
    if checks.optional_count("max_answers", max_answers) and (generates or not tokenizer):
        raise ValueError("max_answers needs a tokenizer, and a model that does not generate.")

    processing = input_signature, preprocess, postprocess, tokenizer, pairs, chat, max_answers
    tracer = signatures.Tracer(model, signature, generates, limits, *processing, jit_compile)
    with (
        Progress("Export") as progress,
        tuned_for(device),
        new_version(base_path, version) as draft,
        FloatWeights() as floats,
    ):
        progress.status = "step 1 of 3, tracing"
        with only_proven():
            functions = tracer.trace(floats)
        saved_model.check_operations(functions, allow_xla=jit_compile)
        progress.status = "step 2 of 3, running the warm-up requests"
        least_size = max((x.example_size for x in inputs.values()), default=1)
        warmup.write(functions, warmup_requests, draft.path, least_size)
        progress.status = "step 3 of 3, writing"
        sources = floats, tokenizer, preprocess, postprocess, model
        saved_model.write(functions, resources.used_by(functions.values(), sources), draft.path)
    return str(draft.path)
