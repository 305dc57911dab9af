"""What is wrong with a checkpoint, or not supported, is named."""

import json
import shutil
import sys

import numpy as np
import pytest

import keras_attention as ka
from tests.convert.peers import CLASSES, edit_json, edit_tensors, random_peer

pytestmark = pytest.mark.slow  # `make test` does not install the peer.

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for kind, class_name in CLASSES.items():
        random_peer(class_name).save_pretrained(folder / kind)
    random_peer(CLASSES["llama"]).save_pretrained(folder / "sharded", max_shard_size=9000)
    return folder


@pytest.fixture
def copy(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / kind)


def assert_refused(folder, message, **options):
    with pytest.raises(ValueError, match=message):
        ka.from_huggingface(folder, **options)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("bert", {"model_type": "albert"}, "model_type .*config.json.* Received 'albert'"),
        ("bert", {"is_causal": True}, "is_causal=True"),
        ("bart", {"decoder_attention_heads": 2}, "decoder_attention_heads=2"),
        ("bart", {"encoder_layerdrop": 0.1}, "encoder_layerdrop=0.1"),
        ("bart", {"is_causal": True}, "is_causal=True"),
        ("distilbert", {"activation": "laplace"}, "^activation .* Received 'laplace'"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 2}, "layer_types .*chunked"),
        ("gpt2", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types="),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types="),
        ("modernbert", {"is_causal": True}, "is_causal=True"),
        ("mpnet", {"relative_attention_num_buckets": 8}, "relative_attention_num_buckets=8"),
        ("qwen2", {"use_sliding_window": False}, "use_sliding_window"),
        ("roberta", {"position_embedding_type": "relative_key"}, "position_embedding_type="),
        ("t5", {"is_causal": True}, "is_causal=True"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type='relative"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"hidden_act": "laplace"}, "hidden_act .* Received 'laplace'"),
        ("bert", {"hidden_size": "24"}, "hidden_size .* Received '24'"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("bert", {"vocab_size": 32}, r"word_embeddings.weight .* \(32, 24\). Received \(31, 24\)"),
        ("bert", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"n_layer": 1}, r"no use for the tensors h\.1\."),
        ("gpt2", {"n_layer": 3}, r"missing tensors: h\.2\."),
        ("gpt2", {"tie_word_embeddings": False}, "missing tensors: lm_head.weight"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "Received 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor in rope_scaling"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight .* must have shape"),
        ("t5", {"feed_forward_proj": "gated-relu", "is_gated_act": ...}, "missing tensors: .*wi_0"),
    ],
)
def test_config(copy, kind, changes, message):
    folder = copy(kind)
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, "missing tensors: layers.0.self_attn.q_proj.weight"),
        ({"lm_head.weight": None}, "missing tensors: lm_head.weight"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(6)}, "no use for .*q_norm.weight"),
        ({QUERY: np.ones((24, 24), "int8")}, "q_proj.weight .* Received I8"),
        ({QUERY.removeprefix("model."): np.ones((24, 24))}, "q_proj.weight twice"),
    ],
)
def test_tensors(copy, changes, message):
    folder = copy("llama")
    edit_tensors(
        folder, lambda found: {k: x for k, x in (found | changes).items() if x is not None}
    )
    assert_refused(folder, message)


@pytest.mark.parametrize("kept", [0, 100, -1])
@pytest.mark.parametrize("pattern", ["config.json", "*index.json", "model-00002*"])
def test_a_truncated_file(copy, pattern, kept):
    (path,) = copy("sharded").glob(pattern)
    path.write_bytes(path.read_bytes().rstrip(b"\n" if path.suffix == ".json" else b"")[:kept])
    assert_refused(path.parent, path.name)


@pytest.mark.parametrize("pattern", ["config.json", "model-00002*"])
def test_a_missing_file(copy, pattern):
    (path,) = copy("sharded").glob(pattern)
    path.unlink()
    assert_refused(path.parent, f"has no {path.name}")


def test_an_index_cannot_point_outside_its_folder(copy):
    folder, _ = copy("sharded"), copy("llama")
    shards = {QUERY: "../llama/model.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_refused(folder, "files beside it")


def test_a_pickle_is_not_read(copy):
    folder = copy("gpt2")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pickle")


def test_a_config_with_a_byte_order_mark_is_read(copy):
    path = copy("gpt2") / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert ka.from_huggingface(path.parent).vocabulary_size == 31


def test_arguments(originals):
    assert_refused(originals / "absent", "must be a directory")
    assert_refused(str(originals / "gpt2" / "config.json"), "must be a directory")
    assert_refused(None, "name_or_directory")
    assert_refused(originals / "gpt2", "revision", revision="main")
    assert_refused(originals / "gpt2", "trust_remote_code", trust_remote_code=True)
    assert_refused(originals / "gpt2", "^dropout must", dropout=2)
    for dtype in ("int8", "int8_from_float32"):
        assert_refused(originals / "gpt2", "^dtype must", dtype=dtype)


def test_a_bias_on_barts_logits(copy):
    folder = copy("bart")
    edit_tensors(folder, lambda found: found | {"final_logits_bias": np.ones((1, 31), "float32")})
    assert_refused(folder, "final_logits_bias")


def test_the_arguments_of_a_task(originals):
    folder = originals / "bert"
    assert_refused(folder, "^task must be one of", task="sentiment")
    assert_refused(folder, "class_count needs task", class_count=2)
    assert_refused(folder, "class_count needs task", task="span", class_count=3)
    assert_refused(folder, "has no head .* pass class_count", task="classification")
    assert_refused(folder, "task='span'.* Received 'pooling'", task="span", pooling="mean")
    assert_refused(folder, "end_token has no effect", end_token=2)


def test_the_missing_extra_is_named(originals, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="`huggingface` extra"):
        ka.from_huggingface(originals / "gpt2")
