"""DeBERTa's options. `test_families.py` has its heads, and LoRA."""

import numpy as np
import pytest

import keras_attention as ka
from keras_attention.positions.relative_vectors import _buckets
from tests.convert import peers
from tests.convert.peers import load, random_peer, relative_error
from tests.helpers import to_numpy

pytestmark = pytest.mark.slow

OPTIONS = {
    "own projections": {"share_att_key": False, "norm_rel_ebd": "none"},
    "no buckets": {"position_buckets": -1, "max_relative_positions": 4, "pos_att_type": "c2p"},
    "absolute too": {"position_biased_input": True, "type_vocab_size": 2, "pos_att_type": ["p2c"]},
    "absolute alone": {"position_biased_input": True, "relative_attention": False}
    | {"norm_rel_ebd": "none"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_matches_transformers_and_is_written_back(name, tmp_path):
    peer = random_peer("DebertaV2Model", **OPTIONS[name])
    model = load(peer, tmp_path / "base")
    assert relative_error(model, peer) < 1e-5
    ka.to_huggingface(model, tmp_path / "again")
    assert relative_error(model, peers.reloaded(peer, tmp_path / "again")) < 1e-5


def test_rows_of_several_tiles_match_transformers(tmp_path):
    config = {"max_position_embeddings": 512, "position_buckets": 256, "num_hidden_layers": 1}
    peer = random_peer("DebertaV2Model", **config)
    model, tokens = load(peer, tmp_path), np.random.default_rng(0).integers(3, 31, (2, 700))
    assert {x[0] for x in ka.attention_paths(model, tokens).values()} == {"tiled"}
    assert relative_error(model, peer, tokens, np.arange(700) < [[700], [333]]) < 1e-5


def test_the_published_buckets_are_those_of_transformers():
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    expected = make_log_bucket_position(peers.torch.arange(-512, 513), 256, 512)
    np.testing.assert_array_equal(_buckets(512, 512), expected)


def test_a_convolution_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="conv_kernel_size=3"):
        load(random_peer("DebertaV2Model", conv_kernel_size=3), tmp_path)


@pytest.mark.download
@pytest.mark.manual
def test_a_published_classifier():
    name = "cross-encoder/nli-deberta-v3-xsmall"
    tokenizer = peers.transformers.AutoTokenizer.from_pretrained(name)
    texts = ["A man eats pizza.", "The sky is blue. " * 120], ["He is eating.", "It is green."]
    inputs = tokenizer(*texts, padding=True, return_tensors="pt")
    peer = peers.transformers.AutoModelForSequenceClassification.from_pretrained(name)
    found = ka.from_huggingface(name, task="classification")(
        {k: x.numpy() for k, x in inputs.items()}
    )
    np.testing.assert_allclose(to_numpy(found), peer(**inputs).logits.detach(), atol=1e-4)
