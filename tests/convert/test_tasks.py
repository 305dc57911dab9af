"""New heads, problem types, and the files of sentence-transformers."""

import json

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.convert import peers
from tests.convert.peers import TOKENS, load, random_peer, task_error
from tests.helpers import to_numpy

pytestmark = pytest.mark.slow


def test_a_new_head_starts_from_the_trained_pooler_and_is_written_with_its_names(tmp_path):
    peer = random_peer("BertForPreTraining")
    options = {"task": "classification", "class_count": 3, "class_names": ["a", "b", "c"]}
    model = load(peer, tmp_path, **options, name="tuned", seed=0)
    pooled = peer.bert(peers.torch.tensor(TOKENS)).pooler_output.detach().numpy()
    expected = pooled @ model.head.get_weights()[0]
    np.testing.assert_allclose(to_numpy(model(TOKENS)), expected, atol=1e-5)

    ka.to_huggingface(model, tmp_path / "tuned")
    again = peers.transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "tuned"
    )
    assert task_error(model, again) < 1e-5 and again.config.id2label[2] == "c"


def test_another_tasks_head_of_the_same_name_is_not_taken(tmp_path):
    peer = random_peer("BertForSequenceClassification")
    with pytest.raises(ValueError, match="no head for task='token_classification'"):
        load(peer, tmp_path, task="token_classification")
    with pytest.raises(ValueError, match="no head for task='span'.*class_count=2"):
        ka.from_huggingface(tmp_path, task="span")
    assert type(ka.from_huggingface(tmp_path, task="span", class_count=2)) is ka.SpanExtractor
    fresh = ka.from_huggingface(tmp_path, task="classification", class_count=2)
    assert task_error(fresh, peer) > 0.1 and fresh.class_names is None


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"num_labels": 1}, "multi_label"),
        ({"num_labels": 1, "problem_type": "regression"}, "regression"),
        ({"problem_type": "multi_label_classification"}, "multi_label"),
    ],
)
def test_the_problem_type_is_followed_and_written(config, problem, tmp_path):
    model = load(
        random_peer("BertForSequenceClassification", **config), tmp_path, task="classification"
    )
    ka.to_huggingface(model, tmp_path)
    assert model.problem == ka.from_huggingface(tmp_path, task="classification").problem == problem


@pytest.mark.download
def test_a_reranker_has_the_loss_of_sentence_transformers():
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    name, labels = "cross-encoder/ms-marco-MiniLM-L6-v2", np.array([1, 0, 1], "float32")
    queries = ["Where is Berlin?"] * 3
    passages = ["Berlin is in Germany.", "Bake the bread well.", "Paris has many museums."]
    peer = CrossEncoder(name, device="cpu").eval()
    expected = BinaryCrossEntropyLoss(peer)([queries, passages], peers.torch.tensor(labels))
    model = ka.from_huggingface(name, task="classification")
    model.compile()
    inputs = peer.tokenizer(queries, passages, padding=True, return_tensors="np")
    found = to_numpy(model.compute_loss(inputs, labels, model(inputs)))
    assert found == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_causal_classifier_passes_over_an_end_token_that_pads(family, tmp_path):
    peer = random_peer(f"{family}ForSequenceClassification", pad_token_id=2, eos_token_id=2)
    tokens = np.array([[5, 2, 7, 8, 2], [6, 9, 2, 2, 2], [2, 2, 2, 2, 2]], "int32")
    load(peer, tmp_path / "base", task="classification").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    ka.to_huggingface(model, tmp_path / "again")
    lengths = np.array([5, 3, 1], "int32")
    for mask in (np.ones_like(tokens), np.arange(5) < lengths[:, None]):
        inputs = {"input_ids": tokens, "attention_mask": mask}
        found = to_numpy(model(inputs))
        for each in (peer, peers.reloaded(peer, tmp_path / "again")):
            expected = each(**{k: peers.torch.tensor(x).long() for k, x in inputs.items()}).logits
            np.testing.assert_allclose(found, expected.detach().numpy(), atol=1e-5)
    if keras.backend.backend() == "tensorflow" and family == "Llama":
        import tensorflow as tf

        served = tf.saved_model.load(ka.export_saved_model(model, tmp_path / "served"))
        request = {"tokens": tf.constant(tokens), "lengths": tf.constant(lengths)}
        answer = served.signatures["serving_default"](**request)
        np.testing.assert_allclose(answer["logits"], found, atol=1e-5)


@pytest.mark.parametrize("ignored", [None, 8])
def test_the_token_that_pooling_passes_over_is_written(ignored, tmp_path):
    peer = random_peer("LlamaForSequenceClassification", pad_token_id=2, eos_token_id=2)
    model = load(peer, tmp_path / "base", task="classification")
    model.ignore_token = ignored
    ka.to_huggingface(model, tmp_path / "again")
    again = peers.reloaded(peer, tmp_path / "again")
    for row in ([[5, 7, 2]], [[5, 7, 8]]):
        expected = again(peers.torch.tensor(row)).logits.detach().numpy()
        np.testing.assert_allclose(to_numpy(model(np.array(row))), expected, atol=1e-5)
    assert ka.from_huggingface(tmp_path / "again", task="classification").ignore_token == ignored


def with_modules(folder, steps, pooling):
    modules = [{"path": x, "type": f"sentence_transformers.models.{x}"} for x in steps]
    modules[0]["path"] = ""
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text(json.dumps(pooling))
    peer = random_peer("BertModel")
    return peer, load(peer, folder, task="embedding")


@pytest.mark.parametrize(
    ("pooling", "token"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0),
        ({"pooling_mode": "lasttoken"}, -1),
    ],
)
def test_the_pooling_of_sentence_transformers_is_followed_and_written(pooling, token, tmp_path):
    peer, model = with_modules(tmp_path, ["Transformer", "Pooling"], pooling)
    expected = peer(peers.torch.tensor(TOKENS))[0][:, token].detach().numpy()
    ka.to_huggingface(model, tmp_path / "again")
    for x in (model, ka.from_huggingface(tmp_path / "again", task="embedding")):
        np.testing.assert_allclose(to_numpy(x(TOKENS)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "pooling", "message"),
    [
        (["Transformer", "Pooling", "Dense"], {"pooling_mode": "mean"}, "Dense"),
        (["Transformer", "Pooling"], {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (["Transformer", "Pooling"], {"pooling_mode": ["cls", "mean"]}, "'cls', 'mean'"),
    ],
)
def test_other_modules_and_poolings_are_refused(steps, pooling, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        with_modules(tmp_path, steps, pooling)
