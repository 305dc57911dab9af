"""Every family from transformers and back, with LoRA and with each head, on tiny checkpoints."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.convert import families
from tests.convert import peers
from tests.convert.peers import CLASSES, REAL, TOKENS, load, random_peer, relative_error, task_error
from tests.helpers import to_numpy

# `test_images_and_speech.py` has the others.
FAMILIES = {k: x for k, x in families.FAMILIES.items() if k not in ("dinov2", "vit", "whisper")}

pytestmark = pytest.mark.slow

ALL = ["query", "key", "value", "output", "feed_forward"]
GENERATING = [family for family, name in CLASSES.items() if "For" in name or "LMHead" in name]
AUTO = peers.transformers.models.auto.modeling_auto
HEADS = [
    (task, names[family])
    for task, names in {
        "classification": AUTO.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "token_classification": AUTO.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        "span": AUTO.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    }.items()
    for family in FAMILIES
    if family in names
]


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_adapter_and_merged_weights_match_transformers_and_peft(family, tmp_path):
    peft = pytest.importorskip("peft")
    peer = random_peer(CLASSES[family])
    model = load(peer, tmp_path / "base")
    assert relative_error(model, peer) < 1e-5

    ka.enable_lora(model, rank=2, alpha=3, projections=ALL)
    peers.shake_lora(model)
    assert relative_error(model, peer) > 0.01
    ka.save_lora(model, tmp_path / "adapter")
    ka.to_huggingface(model, tmp_path / "tuned")
    tuned = peers.reloaded(peer, tmp_path / "tuned")
    adapted = peft.PeftModel.from_pretrained(peer, tmp_path / "adapter")
    assert relative_error(model, adapted) < 1e-4 and relative_error(model, tuned) < 1e-4
    ka.merge_lora(model)
    assert relative_error(model, adapted) < 1e-4


@pytest.mark.parametrize("family", GENERATING)
def test_the_cache_gives_the_logits_of_transformers(family, tmp_path):
    peer = random_peer(CLASSES[family], decoder_start_token_id=1)
    model, tokens = load(peer, tmp_path), peers.torch.tensor(TOKENS[:, :7])
    if model.continues_prompt:
        cache, inputs = model.new_cache(3, 7), {"input_ids": tokens}
    else:
        cache = model.new_cache(3, 7, TOKENS, REAL)
        inputs = {"input_ids": peers.torch.tensor(TOKENS), "decoder_input_ids": tokens}
        inputs["attention_mask"] = peers.torch.tensor(REAL)
    pieces = []
    for new in np.split(TOKENS[:, :7], [5, 6], axis=1):
        logits, cache = model.extend(new, cache)
        pieces.append(to_numpy(logits))
    expected = peer(**inputs).logits.detach().numpy()
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), expected, atol=1e-4)


@pytest.mark.parametrize(("task", "class_name"), HEADS)
def test_a_head_matches_transformers_and_is_written_back(task, class_name, tmp_path, recwarn):
    names = ["sí", "no", "n/a"][: 2 if task == "span" else 3]
    special = {"pad_token_id": 1 if "MPNet" in class_name else 0, "eos_token_id": 2}
    peer = random_peer(
        class_name, id2label=dict(enumerate(names)), decoder_start_token_id=0, **special
    )
    model = load(peer, tmp_path / "base", task=task)
    assert task_error(model, peer) < 1e-5
    assert task == "span" or model.class_names == names
    assert not [x for x in recwarn if "keras_attention" in x.filename or x.filename == __file__]

    ka.to_huggingface(model, tmp_path / "again")
    again = peers.reloaded(peer, tmp_path / "again")
    assert task == "span" or again.config.id2label == peer.config.id2label
    assert task_error(model, again) < 1e-5
    stored = [peers.tensor_names(tmp_path / folder) for folder in ("base", "again")]
    assert stored[0] == stored[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedding_is_the_mean_of_the_states_of_transformers(family, tmp_path):
    peer = random_peer(CLASSES[family], num_hidden_layers=1, layer_types=None)
    model = load(peer, tmp_path, task="embedding", normalize=False)
    body = peer.encoder if family == "t5" else peer.base_model
    states = body(peers.torch.tensor(TOKENS[:1]))[0].detach().numpy()
    np.testing.assert_allclose(to_numpy(model(TOKENS[:1])), states.mean(axis=1), atol=1e-5)


def test_a_model_is_written_back_after_a_keras_file(tmp_path):
    peer = random_peer("ModernBertForSequenceClassification", classifier_pooling="mean")
    load(peer, tmp_path / "base", task="classification").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    ka.to_huggingface(model, tmp_path / "again")
    assert task_error(model, peer) < 1e-5
    assert task_error(model, peers.reloaded(peer, tmp_path / "again")) < 1e-5
