"""ViT, DINOv2 and Whisper against transformers: tiny random checkpoints, then published ones."""

import shutil
import subprocess
import wave

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.convert.peers import load, reloaded, shake_lora, torch, transformers
from tests.helpers import to_numpy
from tests.references.compare import normal

_IMAGE = {"hidden_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
_IMAGE |= {"image_size": 6, "patch_size": 2}
_WHISPER = {"vocab_size": 31, "d_model": 12, "num_mel_bins": 5, "max_source_positions": 4}
_WHISPER |= {"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
for _stack in ("encoder", "decoder"):
    _WHISPER |= {f"{_stack}_layers": 1, f"{_stack}_attention_heads": 2, f"{_stack}_ffn_dim": 7}
PIXELS = {"pixel_values": normal(2, 3, 6, 6)}
OTHER_SIZE = {"pixel_values": normal(2, 3, 4, 10)}
SPEECH = {"input_features": normal(2, 5, 8), "decoder_input_ids": np.array([[3, 5, 9], [3, 8, 7]])}
TINY = {
    "ViTModel": (_IMAGE | {"intermediate_size": 7, "qkv_bias": False}, PIXELS),
    "ViTForImageClassification": (_IMAGE | {"intermediate_size": 7, "num_labels": 3}, PIXELS),
    "Dinov2Model": (_IMAGE | {"use_swiglu_ffn": True}, OTHER_SIZE),
    "Dinov2ForImageClassification": (_IMAGE | {"num_labels": 3}, OTHER_SIZE),
    "WhisperForConditionalGeneration": (_WHISPER, SPEECH),
}


def their_output(peer, inputs):
    with torch.no_grad():
        return peer(**{name: torch.tensor(x) for name, x in inputs.items()})[0].numpy()


def error(found, expected):
    found = np.abs(to_numpy(found) - expected).max() / np.abs(expected).max()
    print(f"\nrelative error {found:.1e}")
    return found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pooler")
@pytest.mark.parametrize("name", TINY)
def test_a_checkpoint_loads_and_is_written_back(name, tmp_path):
    kind, (config, inputs) = getattr(transformers, name), TINY[name]
    torch.manual_seed(0)
    peer = kind(kind.config_class(**config)).eval()
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    expected = their_output(peer, inputs)
    model = load(peer, tmp_path / "theirs", task="classification" if "Class" in name else None)
    assert error(model(inputs), expected) < 1e-5
    model.save(tmp_path / "model.keras")
    ka.to_huggingface(keras.saving.load_model(tmp_path / "model.keras"), tmp_path / "ours")
    written = reloaded(peer, tmp_path / "ours", unused="embeddings.mask_token")
    assert error(their_output(written, inputs), expected) < 1e-6

    gated = config.get("use_swiglu_ffn")
    ka.enable_lora(
        model, 2, projections=["query", "key", "value", "output"] + ["feed_forward"] * (not gated)
    )
    shake_lora(model)
    ka.save_lora(model, tmp_path / "adapter")
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(peer, tmp_path / "adapter")
    expected = their_output(adapted, inputs)
    assert error(model(inputs), expected) < 1e-4
    adapted.save_pretrained(tmp_path / "again")
    for weight in model.trainable_weights:
        weight.assign(0 * weight)
    ka.load_lora(model, tmp_path / "again")
    assert error(model(inputs), expected) < 1e-4


def assert_fit_lowers_the_loss(model, x, y):
    model.compile(keras.optimizers.SGD(1e-4), jit_compile=False)
    before, after = model.fit(x, y, epochs=2, verbose=0).history["loss"]
    print(f"\nloss {before:.3f}, then {after:.3f}")
    assert after < before


def photo():
    """Smooth stripes and a disc, in a size that no model takes as it is."""
    y, x = np.mgrid[:300, :400]
    planes = np.sin(x / 17), np.cos(y / 29), (np.hypot(x - 150, y - 120) < 80) * 2.0 - 1
    return (np.dstack(planes) * 127 + 128).astype("uint8")


@pytest.mark.manual
@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "task"),
    [("google/vit-base-patch16-224", "classification"), ("facebook/dinov2-small", None)],
)
def test_published_image_models(name, task):
    inputs = dict(
        transformers.AutoImageProcessor.from_pretrained(name)(photo(), return_tensors="np")
    )
    kind = transformers.AutoModelForImageClassification if task else transformers.AutoModel
    model = ka.from_huggingface(name, task=task)
    assert error(model(inputs), their_output(kind.from_pretrained(name), inputs)) < 1e-4
    if task:
        assert_fit_lowers_the_loss(model, inputs, np.array([3]))


def spoken(text, voice, folder):
    """Samples at 16 kHz."""
    subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "140", "-w", folder / "x.wav", text], check=True
    )
    with wave.open(str(folder / "x.wav")) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(-1), "<i2") / 2**15
    times = np.arange(0, len(samples), rate / 16_000)
    return np.interp(times, np.arange(len(samples)), samples).astype("float32")


@pytest.mark.download
@pytest.mark.tensorflow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.manual)])
def test_published_whisper(is_whole, tmp_path):
    """The whole test also exports the model and trains it."""
    import tensorflow as tf

    name = "openai/whisper-tiny"
    rows = [
        spoken("Good morning. The weather is very nice today.", "en-us", tmp_path),
        spoken("Guten Morgen. Ich möchte heute mit dem Zug nach Berlin fahren.", "de", tmp_path),
    ]
    model = ka.from_huggingface(name)
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    theirs = extractor(rows, sampling_rate=16_000, return_tensors="np")["input_features"]
    samples = np.stack([np.pad(x, (0, max(map(len, rows)) - len(x))) for x in rows])
    features = model.log_mel(samples)
    assert error(features, theirs.swapaxes(1, 2)) < 1e-4

    config = peer.generation_config
    languages = peer.detect_language(torch.tensor(theirs)).tolist()
    assert languages == [config.lang_to_id["<|en|>"], config.lang_to_id["<|de|>"]]
    prompt = [languages[0], config.task_to_id["transcribe"], config.no_timestamps_token_id]
    text = np.array([[model.start_token, *prompt, 440]])
    inputs = {"input_features": theirs[:1], "decoder_input_ids": text}
    assert error(model(inputs), their_output(peer, inputs)) < 1e-4

    expected = peer.generate(torch.tensor(theirs), max_new_tokens=40).numpy()
    expected = np.pad(expected, [(0, 0), (0, 40 - expected.shape[1])], constant_values=50257)
    assert (
        to_numpy(model.generate(features, max_new_tokens=40).tokens).tolist() == expected.tolist()
    )
    if not is_whole:
        return

    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path, max_new_tokens=40))
    request = {"samples": tf.constant(samples), "lengths": tf.constant([*map(len, rows)])}
    assert served.signatures["generate"](**request)["tokens"].numpy().tolist() == expected.tolist()

    one = {"features": features[:1], "decoder_tokens": text[:, :-1]}
    assert_fit_lowers_the_loss(model, one, text[:, 1:])
