"""Whisper begins as in transformers, with no options but the length."""

import json

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.convert import whisper_prompt
from keras_attention.convert.origin import Origin
from tests.convert.peers import torch, transformers
from tests.decoding.toy import rows
from tests.references.compare import normal

pytestmark = pytest.mark.slow

FEATURES = 3 * normal(6, 5, 8)
LANGUAGES = {"<|en|>": 20, "<|de|>": 21, "<|hi|>": 22, "<|fr|>": 23}
MULTILINGUAL = {
    "lang_to_id": LANGUAGES,
    "task_to_id": {"translate": 24, "transcribe": 25},
    "no_timestamps_token_id": 30,
    "forced_decoder_ids": [[1, None], [2, 25]],
}


@pytest.fixture(scope="module")
def tiny():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 7}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()},
        **{"vocab_size": 31, "d_model": 12, "num_mel_bins": 5, "max_source_positions": 4},
        **{"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3},
        begin_suppress_tokens=None,
    )
    torch.manual_seed(0)
    peer = transformers.WhisperForConditionalGeneration(config).eval()
    for name, parameter in peer.named_parameters():
        if "norm" not in name and "bias" not in name:
            torch.nn.init.normal_(parameter, std=1.0)
    return peer


def saved(peer, folder, settings):
    peer.save_pretrained(folder)
    tokens = {"decoder_start_token_id": 3, "eos_token_id": 2, "pad_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(tokens | settings))
    return folder


def their_tokens(folder):
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    found = peer.generate(torch.tensor(FEATURES), max_new_tokens=4).tolist()
    return [[token for token in row if token != 2] for row in found]


def our_tokens(result):
    return [[token for token in row if token != 2] for row in rows(result)]


@pytest.mark.parametrize(
    "settings",
    [
        MULTILINGUAL,
        MULTILINGUAL | {"forced_decoder_ids": None},
        MULTILINGUAL | {"forced_decoder_ids": [[1, 21], [2, 24], [3, 30]]},
        MULTILINGUAL | {"language": "Hindi"},
        MULTILINGUAL | {"language": "de", "task": "translate"},
        MULTILINGUAL | {"language": "<|fr|>"},
        MULTILINGUAL | {"task": "translate"},
        {"no_timestamps_token_id": 30, "forced_decoder_ids": [[1, 30]], "is_multilingual": False},
        {},
    ],
)
def test_the_prompt_is_that_of_transformers(tiny, settings, monkeypatch):
    monkeypatch.setattr(tiny, "detect_language", lambda **_: torch.tensor([-1]))
    config = transformers.GenerationConfig(decoder_start_token_id=3, **settings)
    config.return_timestamps = False
    (expected,) = tiny._retrieve_init_tokens(None, 1, config, tiny.config, 8, {}).tolist()
    (found,) = whisper_prompt.read(settings, Origin("tiny", {})) or [[]]
    assert [3, *(-1 if isinstance(x, ka.decoding.OneOf) else x for x in found)] == expected


def test_each_rows_language_is_detected_also_after_saving_and_in_an_export(tiny, tmp_path):
    folder = saved(tiny, tmp_path / "theirs", MULTILINGUAL | {"suppress_tokens": [5]})
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    assert len(set(peer.detect_language(torch.tensor(FEATURES)).tolist())) > 1
    expected, features = their_tokens(folder), FEATURES.swapaxes(1, 2)
    ka.from_huggingface(folder).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert our_tokens(model.generate(features, max_new_tokens=4)) == expected

    import tensorflow as tf

    specs = {"features": tf.TensorSpec([None, 8, 5]), "lengths": tf.TensorSpec([None], tf.int32)}
    options = {"input_signature": specs, "preprocess": dict, "warmup_requests": {}}
    served = tf.saved_model.load(
        ka.export_saved_model(model, tmp_path, max_new_tokens=4, **options)
    )
    answer = served.signatures["generate"](features=features, lengths=np.full(6, 8, "int32"))
    assert our_tokens(ka.decoding.Generation(**answer)) == expected

    model.generation_defaults["decoder_prompt"] = [[21, 24, 30]]
    ka.to_huggingface(model, tmp_path / "ours")
    translated = our_tokens(model.generate(features, max_new_tokens=4))
    assert translated == their_tokens(tmp_path / "ours") != expected
    model.generation_defaults["decoder_prompt"] = [[21, 24]]
    with pytest.raises(ValueError, match="decoder_prompt.* cannot be written"):
        ka.to_huggingface(model, tmp_path / "ours")


@pytest.mark.parametrize(
    "setting", [{"return_timestamps": True}, {"no_speech_threshold": 0.0}, {"language": "klingon"}]
)
def test_what_cannot_be_followed_is_refused_by_name(tiny, setting, tmp_path):
    model = ka.from_huggingface(saved(tiny, tmp_path, MULTILINGUAL | setting))
    with pytest.raises(ValueError, match=f"{min(setting)}=.* not supported"):
        model.generate(FEATURES.swapaxes(1, 2), max_new_tokens=4)


@pytest.mark.parametrize(
    "prompt", [[[20, ka.decoding.OneOf([21])]], [[ka.decoding.OneOf([21])], [20]]]
)
def test_one_of_must_begin_the_only_row(prompt):
    with pytest.raises(ValueError, match="OneOf can only be the first token"):
        ka.Seq2SeqTransformer(31, 31, 8, 2, 1).generate(
            [[3], [4]], max_new_tokens=1, decoder_prompt=prompt
        )


def test_another_feature_extractor_is_refused(tiny, tmp_path):
    (saved(tiny, tmp_path, {}) / "preprocessor_config.json").write_text('{"hop_length": 80}')
    with pytest.raises(ValueError, match="hop_length=80 in .*preprocessor_config.json"):
        ka.from_huggingface(tmp_path)
