"""Files that earlier versions saved still load, and give the outputs that they gave then."""

import inspect
import io
import shutil
import zipfile

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.compatibility.public import public_objects
from tests.compatibility.saved_files import CASES, FILES, make, run
from tests.helpers import to_numpy

# Only a subclass of these can be called.
BASES = {ka.GlobalSoftAttention, ka.positions.PositionScheme, ka.TokenModel}
STRATEGIES = {  # No model holds one, but a user's own config may.
    "Greedy": {},
    "Beam": {"beam_size": 3, "length_penalty": 0.5},
    "Sample": {"temperature": 0.5, "top_k": 3, "top_p": 0.75, "repetition_penalty": 1.5, "seed": 7},
    "MinLength": {"count": 3},
    "NoRepeatNgram": {"size": 2},
    "Suppress": {"tokens": (1, 4)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_saved_files_give_their_outputs(name, tmp_path):
    shutil.unpack_archive(FILES / f"{name}.zip", tmp_path)
    arrays = np.load(tmp_path / "arrays.npz")
    loaded, rebuilt = keras.saving.load_model(tmp_path / "model.keras"), make(name)
    for weight in rebuilt.weights:
        weight.assign(np.zeros(weight.shape))
    rebuilt.load_weights(tmp_path / "model.weights.h5")

    for model in (loaded, rebuilt):
        output = run(model, arrays["first"], arrays["second"])
        np.testing.assert_allclose(output, arrays["output"], atol=1e-4, equal_nan=False)
    assert [w.shape for w in loaded.trainable_weights] == [
        w.shape for w in rebuilt.trainable_weights
    ]
    if name == "generation_defaults":
        found, expected = (
            keras.saving.serialize_keras_object(x.generation_defaults) for x in (loaded, rebuilt)
        )
        assert found == expected
    elif hasattr(loaded, "generation_defaults"):
        assert loaded.generation_defaults == {}
    if name.endswith("lora_apart"):
        assert all(np.any(to_numpy(weight)) for weight in loaded.trainable_weights)
    if name == "compiled":
        assert loaded.optimizer.iterations.numpy() == 1
    if name == "token_crossentropy":
        assert loaded.loss.label_smoothing == 0.1


@pytest.mark.parametrize(("name", "config"), STRATEGIES.items())
def test_a_saved_strategy_loads(name, config):
    saved = {"class_name": name, "registered_name": f"keras_attention>{name}", "config": config}
    strategy = keras.saving.deserialize_keras_object(saved)
    assert type(strategy) is getattr(ka.decoding, name)
    assert {key: getattr(strategy, key) for key in config} == config


def test_every_file_has_its_case():
    assert sorted(path.stem for path in FILES.iterdir()) == sorted(CASES)


def test_every_public_layer_and_saved_option_is_in_a_file():
    configs = " ".join(f'"keras_attention>{name}"' for name in STRATEGIES)
    for path in FILES.iterdir():
        model = io.BytesIO(zipfile.Path(path, "model.keras").read_bytes())
        configs += zipfile.Path(model, "config.json").read_text(encoding="utf-8")
    classes = {x for x in public_objects().values() if inspect.isclass(x)} - BASES
    names = {cls: keras.saving.get_registered_name(cls) for cls in classes}
    saved = [n for cls, n in names.items() if ">" in n or issubclass(cls, keras.Layer)]
    missing = [name for name in saved if f'"{name}"' not in configs]
    assert not missing, "Add a case to saved_files.py, and run it."
