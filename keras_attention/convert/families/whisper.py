"""Whisper checkpoints."""

from keras_attention.convert.config import Config
from keras_attention.convert.families import bart
from keras_attention.convert.families.family import Family, Recipe, text_tokens
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.models import log_mel
from keras_attention.models.speech_to_text import SpeechToText
from keras_attention.positions import Learned

# A key's bias moves all of a query's scores alike, so ours changes nothing and Whisper has none.
_BLOCK: dict[str, Source | str] = {
    ours: module(theirs, has_bias=not theirs.endswith("k_proj"))
    for ours, theirs in bart.BLOCK.items()
}
_OUTSIDE_STACKS = {
    "first_convolution": "encoder.conv1",
    "second_convolution": "encoder.conv2",
    "decoder_embedding": "decoder.embed_tokens",
}


def _stack(stack: str, depth: int) -> Table:
    own = table({"position": "embed_positions", "final_norm": "layer_norm"})
    return table(own | blocks(_BLOCK, depth, "blocks", "layers"), f"{stack}.", f"{stack}.")


def _check_features(config: Config) -> None:
    """The model's `log_mel` stands for the checkpoint's feature extractor."""
    if files := config.tokenizer:
        name = "preprocessor_config.json"
        features = Config(files.folder.json(name), f"{files.folder.name}/{name}")
        features.require(sampling_rate=log_mel.SAMPLE_RATE, n_fft=log_mel.WINDOW)
        features.require(hop_length=log_mel.HOP, dither=0, padding_value=0, padding_side="right")


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    _check_features(config)
    stacks = bart.stack_arguments(config, size=384, head_count=6, depth=4, dropout=0.0)
    vocabulary_size = config.count("vocab_size", 51865)
    config.require(scale_embedding=False)
    if not config.replaces_dropout:
        config.require(apply_spec_augment=False)
    tensors.merge("decoder.embed_tokens.weight", "proj_out.weight")  # One that differs is refused.
    state_count = config.count("max_source_positions", 1500)
    arguments = stacks | {
        "feature_size": config.count("num_mel_bins", 80),
        "vocabulary_size": vocabulary_size,
        "max_frame_count": 2 * state_count,
        "max_length": config.count("max_target_positions", 448),
        **text_tokens(config, vocabulary_size, 50256, 50256, pad=50256),
        "start_token": config.get("decoder_start_token_id", 50257),
        "encoder_position": Learned(state_count, trainable=False),  # It holds sinusoids.
    }
    sources = _stack("encoder", stacks["layer_count"])
    sources |= _stack("decoder", stacks["decoder_layer_count"])
    return SpeechToText, arguments, sources | table(_OUTSIDE_STACKS)


FAMILY = Family(_recipe, "model.", "", "Whisper", aliases=bart.ALIASES)
