"""Each family's masked language model, against transformers and back."""

import numpy as np
import pytest

import keras_attention as ka
from tests.convert import peers
from tests.convert.peers import REAL, TOKENS, load, random_peer, task_error

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((x, {}) for x in ("Bert", "DistilBert", "Roberta", "XLMRoberta", "MPNet", "DebertaV2")),
        ("ModernBert", {}),
        ("ModernBert", {"decoder_bias": False}),
        ("Roberta", {"hidden_act": "relu"}),
    ],
)
def test_logits_and_writing_back(family, config, tmp_path):
    peer = random_peer(f"{family}ForMaskedLM", **config)
    model = load(peer, tmp_path / "theirs", task="masked_lm")
    assert task_error(model, peer) < 1e-5
    for weight in model.weights:
        weight.assign(weight * 1.1)
    ka.to_huggingface(model, tmp_path / "ours")
    assert task_error(model, peers.reloaded(peer, tmp_path / "ours")) < 1e-5


def test_the_loss_is_that_of_transformers(tmp_path):
    peer = random_peer("BertForMaskedLM")
    labels = np.where(REAL & (TOKENS % 3 == 0), np.roll(TOKENS, 1), -100)
    inputs = {"input_ids": TOKENS, "attention_mask": REAL, "labels": labels}
    expected = peer(**{name: peers.torch.tensor(x).long() for name, x in inputs.items()}).loss
    model = load(peer, tmp_path, task="masked_lm")
    model.compile(run_eagerly=True)
    found = model.evaluate({"tokens": TOKENS, "padding_mask": REAL}, labels, verbose=0)[0]
    assert found == pytest.approx(expected.item(), rel=1e-5)


def test_an_adapter_gives_the_same_logits_in_peft(tmp_path):
    peft, peer = pytest.importorskip("peft"), random_peer("BertForMaskedLM")
    model = load(peer, tmp_path / "base", task="masked_lm")
    ka.enable_lora(model, 2)
    peers.shake_lora(model)
    ka.save_lora(model, tmp_path / "adapter")
    assert task_error(model, peft.PeftModel.from_pretrained(peer, tmp_path / "adapter")) < 1e-5
    again = ka.from_huggingface(tmp_path / "base", task="masked_lm")
    ka.load_lora(again, tmp_path / "adapter")
    np.testing.assert_allclose(again(TOKENS), model(TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    ("class_name", "config", "message"),
    [
        ("BertModel", {}, "no head for task='masked_lm'"),
        ("GPT2LMHeadModel", {}, "masked_lm"),
        ("BertForMaskedLM", {"tie_word_embeddings": False}, "not tied"),
    ],
)
def test_a_checkpoint_without_a_tied_head_is_refused(class_name, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(random_peer(class_name, **config), tmp_path, task="masked_lm")
