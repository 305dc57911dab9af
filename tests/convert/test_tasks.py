"""New heads, problem types, and the files of sentence-transformers."""

import json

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
    with pytest.warns(UserWarning, match="a new one is started"):
        assert type(ka.from_huggingface(tmp_path, task="span")) is ka.SpanExtractor
    fresh = ka.from_huggingface(tmp_path, task="classification", class_count=2)
    assert task_error(fresh, peer) > 0.1 and fresh.class_names is None


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"num_labels": 1}, "regression"),
        ({"num_labels": 1, "problem_type": "multi_label_classification"}, "multi_label"),
        ({"problem_type": "multi_label_classification"}, "multi_label"),
    ],
)
def test_the_problem_type_is_followed_and_written(config, problem, tmp_path):
    model = load(
        random_peer("BertForSequenceClassification", **config), tmp_path, task="classification"
    )
    ka.to_huggingface(model, tmp_path)
    assert model.problem == ka.from_huggingface(tmp_path, task="classification").problem == problem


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
