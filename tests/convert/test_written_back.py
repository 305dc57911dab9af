"""`to_huggingface` writes a model as it is now, whatever the folder held before."""

import json

import numpy as np
import pytest

import keras_attention as ka
from tests.convert import peers
from tests.convert.peers import edit_json, load, random_peer, task_error
from tests.text.peers import write_wordpiece

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]


def test_no_old_file_changes_the_new_model_and_no_other_file_is_lost(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    random_peer("LlamaForCausalLM", pad_token_id=5).save_pretrained(source)
    (source / "generation_config.json").unlink()
    random_peer("GPT2LMHeadModel").save_pretrained(target, max_shard_size=9000)
    edit_json(target / "generation_config.json", eos_token_id=17, num_beams=3)
    write_wordpiece(target, pad_token="[PAD]")
    (target / "other.safetensors").write_text("mine")

    ka.to_huggingface(ka.from_huggingface(source), target)
    again = ka.from_huggingface(target)
    assert (again.end_token, again.pad_token) == (2, 5)
    theirs = peers.transformers.AutoModelForCausalLM.from_pretrained(target).generation_config
    assert theirs.eos_token_id == 2 and theirs.num_beams in (None, 1)
    files = {path.name for path in target.iterdir()} - {"generation_config.json"}
    assert files == {
        "config.json",
        "model.safetensors",
        "other.safetensors",
        "tokenizer_config.json",
        "vocab.txt",
    }


@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_tokens_are_written_as_they_are_now(class_name, tmp_path):
    peer = random_peer(class_name, pad_token_id=0)
    model = load(peer, tmp_path)
    for end, pad in [((7, 8), 5), (7, 7), (None, None)]:
        model.end_token, model.pad_token = end, pad
        ka.to_huggingface(model, tmp_path)
        again, theirs = ka.from_huggingface(tmp_path), peers.reloaded(peer, tmp_path)
        assert np.array_equal(again.end_token, end) and again.pad_token == pad
        for config in (theirs.config, theirs.generation_config):
            assert np.array_equal(config.eos_token_id, end) and config.pad_token_id == pad
        if not model.continues_prompt:  # T5's is its pad token, unless it is stated.
            assert again.start_token == theirs.generation_config.decoder_start_token_id == 0


def test_a_pad_token_that_would_move_robertas_positions_is_refused(tmp_path):
    model = load(random_peer("RobertaModel"), tmp_path, pad_token=5)
    with pytest.raises(ValueError, match="pad_token=5 cannot be written.* positions"):
        ka.to_huggingface(model, tmp_path)


@pytest.mark.parametrize(("stored", "pooling"), [("cls", "mean"), ("mean", "first")])
def test_modernberts_pooling_and_class_names_are_written_as_they_are_now(stored, pooling, tmp_path):
    peer = random_peer("ModernBertForSequenceClassification", classifier_pooling=stored)
    model = load(peer, tmp_path, task="classification", pooling=pooling)
    model.class_names = ["no", "yes"]
    ka.to_huggingface(model, tmp_path)
    again = peers.reloaded(peer, tmp_path)
    assert task_error(model, again) < 1e-5 and task_error(model, peer) > 0.01
    assert again.config.id2label == {0: "no", 1: "yes"}


def test_a_causal_classifier_is_written_with_the_token_that_it_skips(tmp_path):
    peer = random_peer("LlamaForSequenceClassification", pad_token_id=2, eos_token_id=2)
    model = load(peer, tmp_path, task="classification")
    for pad in (None, 5):  # With the second, it reads the end token.
        if pad:
            model.pad_token = pad
        ka.to_huggingface(model, tmp_path)
        again = peers.reloaded(peer, tmp_path)
        assert again.config.pad_token_id == (pad or 2) and task_error(model, again) < 1e-5
        assert task_error(ka.from_huggingface(tmp_path, task="classification"), again) < 1e-5
    model.pad_token, model.ignore_token = 2, None
    with pytest.raises(ValueError, match="pad_token=2 also ends a text"):
        ka.to_huggingface(model, tmp_path)


def test_what_transformers_would_compute_otherwise_is_refused(tmp_path):
    class Doubled(ka.SentenceEncoder):
        def call(self, inputs, training=None):
            return 2 * super().call(inputs, training)

    peer = random_peer("ModernBertForSequenceClassification")
    highest = load(peer, tmp_path, task="classification", pooling="max")
    doubled = Doubled(highest.backbone)
    doubled.build()
    scaled = load(random_peer("GPT2LMHeadModel"), tmp_path)
    scaled.logit_scale = 0.5
    for model, message in [(highest, "'max'"), (doubled, "Doubled"), (scaled, "logit_scale")]:
        with pytest.raises(ValueError, match=message):
            ka.to_huggingface(model, tmp_path / "out")


def test_a_lora_update_is_not_rounded_to_the_compute_dtype(tmp_path):
    peer = random_peer("LlamaForCausalLM")
    model = load(peer, tmp_path / "theirs", dtype="mixed_bfloat16")
    ka.enable_lora(model, 2)  # Its update starts at zero.
    ka.to_huggingface(model, tmp_path / "ours")
    for name, found in peers.reloaded(peer, tmp_path / "ours").state_dict().items():
        np.testing.assert_array_equal(found, peer.state_dict()[name], name)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    model = load(random_peer("GPT2LMHeadModel"), tmp_path / "base")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    ka.to_huggingface(model, "~/written")
    assert json.loads((tmp_path / "written/config.json").read_text())["model_type"] == "gpt2"


def test_an_adapter_may_lie_beside_a_runs_config_or_beside_its_base(tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    model = load(random_peer("BertModel"), base, task="classification", class_count=2)
    ka.enable_lora(model, 2)
    peers.shake_lora(model)
    run.mkdir()
    (run / "config.json").write_text('{"lr": 0.1}')
    for folder in (run, base):
        ka.save_lora(model, folder)
    assert (run / "config.json").read_text() == '{"lr": 0.1}'
    tokens = np.array([[3, 4, 5]])
    np.testing.assert_allclose(ka.from_huggingface(base)(tokens), model.backbone(tokens), atol=1e-5)
