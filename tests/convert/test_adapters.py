"""Adapters from PEFT, heads that start anew, and files that are written whole or not at all."""

import sys

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.convert import peers
from tests.convert.peers import TOKENS, edit_json, load, random_peer, relative_error, task_error
from tests.helpers import to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")]
peft = pytest.importorskip("peft")


def adapted(peer, folder, **options):
    options = {"r": 2, "lora_alpha": 5, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(peer, peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            peers.torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("GPT2LMHeadModel", {"rank_pattern": {"c_fc": 3}, "alpha_pattern": {"h.1.attn.c_attn": 1}}),
        ("ModernBertModel", {"use_rslora": True}),
        ("LlamaForCausalLM", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("T5ForConditionalGeneration", {}),
    ],
)
def test_pefts_adapter_loads_replaces_another_and_is_written_again(class_name, options, tmp_path):
    peer = random_peer(class_name, scale_attn_by_inverse_layer_idx=True)
    model = load(peer, tmp_path / "base")
    ka.enable_lora(model, rank=1)
    peers.shake_lora(model)
    theirs = adapted(peer, tmp_path / "theirs", **options)
    ka.load_lora(model, tmp_path / "theirs")
    assert relative_error(model, theirs) < 1e-4

    ka.save_lora(model, tmp_path / "ours")
    base = type(peer).from_pretrained(tmp_path / "base")
    again = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    assert relative_error(model, again) < 1e-4
    assert again.num_parameters() == theirs.num_parameters()


def test_one_part_of_a_fused_projection(tmp_path):
    peer = random_peer("GPT2LMHeadModel")
    model = load(peer, tmp_path / "base")
    ka.enable_lora(model, rank=2, projections=["value"])
    peers.shake_lora(model)
    ka.save_lora(model, tmp_path)
    assert relative_error(model, peft.PeftModel.from_pretrained(peer, tmp_path)) < 1e-4


@pytest.mark.parametrize("stem", ["Bert", "ModernBert", "Qwen3"])
def test_a_classifiers_adapter_carries_its_head_both_ways(stem, tmp_path):
    peer = random_peer(f"{stem}ForSequenceClassification", pad_token_id=0)
    model, other = (load(peer, tmp_path / "base", task="classification") for _ in range(2))
    ka.enable_lora(model, rank=2)
    peers.shake_lora(model)
    ka.save_lora(model, tmp_path / "ours")
    assert task_error(model, peft.PeftModel.from_pretrained(peer, tmp_path / "ours")) < 1e-4

    peer = type(peer).from_pretrained(tmp_path / "base")
    theirs = adapted(peer, tmp_path / "theirs", task_type="SEQ_CLS")  # A pooler is linear too.
    for _ in range(2):
        ka.load_lora(other, tmp_path / "theirs")
        assert task_error(other, theirs) < 1e-4
    ka.save_lora(other, tmp_path / "again")
    peer = type(peer).from_pretrained(tmp_path / "base")
    assert task_error(other, peft.PeftModel.from_pretrained(peer, tmp_path / "again")) < 1e-4

    edit_json(tmp_path / "theirs/adapter_config.json", task_type="TOKEN_CLS")
    with pytest.raises(ValueError, match="task_type.*TOKEN_CLS"):
        ka.load_lora(other, tmp_path / "theirs")


def test_a_head_of_ones_own_goes_with_the_adapter(tmp_path):
    options = {"task": "classification", "class_count": 2, "pooling": "mean"}
    tuned, other = (load(random_peer("BertModel"), tmp_path / "base", **options) for _ in range(2))
    ka.enable_lora(tuned, rank=1)
    peers.shake_lora(tuned)
    ka.save_lora(tuned, tmp_path / "adapter")
    ka.load_lora(other, tmp_path / "adapter")
    np.testing.assert_allclose(to_numpy(other(TOKENS)), to_numpy(tuned(TOKENS)), atol=1e-6)


def test_an_update_is_never_lost_or_applied_twice(tmp_path):
    model = load(random_peer("GPT2LMHeadModel"), tmp_path / "base", pad_token=5, end_token=7)
    ka.enable_lora(model, rank=1)
    peers.shake_lora(model)
    ka.to_huggingface(model, tmp_path / "merged")
    again = ka.from_huggingface(tmp_path / "merged")
    assert (again.pad_token, again.end_token) == (5, 7)
    with pytest.raises(ValueError, match="holds a model other than this adapter's base"):
        ka.save_lora(model, tmp_path / "merged")
    ka.save_lora(model, tmp_path / "base")
    with pytest.raises(ValueError, match="holds an adapter"):
        ka.to_huggingface(model, tmp_path / "base")
    ka.enable_lora(ka.merge_lora(model), rank=1, projections=["hidden"])
    with pytest.raises(ValueError, match="may hold an earlier LoRA update"):
        ka.save_lora(model, tmp_path / "second")


@pytest.mark.tensorflow
def test_an_adapter_beside_a_model_is_applied_as_in_transformers(tmp_path):
    peer = random_peer("LlamaForCausalLM")
    peer.save_pretrained(tmp_path)
    adapted(peer, tmp_path)
    theirs = peers.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(ka.from_huggingface(tmp_path), theirs) < 1e-4
    edit_json(tmp_path / "adapter_config.json", use_dora=True)
    with pytest.raises(ValueError, match="use_dora"):
        ka.from_huggingface(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match="is an adapter.* load_lora"):
        ka.from_huggingface(tmp_path)


def test_a_model_of_ones_own_has_adapters_too(tmp_path):
    tuned, other = (ka.Classifier(ka.TokenEncoder(31, 8, 2, 1, seed=0), 2) for _ in range(2))
    for model in (tuned, other):
        model.build()
    ka.enable_lora(tuned, rank=2, projections=["key", "feed_forward"])
    peers.shake_lora(tuned)
    tuned.save(tmp_path / "model.keras")
    ka.save_lora(keras.saving.load_model(tmp_path / "model.keras"), tmp_path)
    ka.load_lora(other, tmp_path)
    np.testing.assert_allclose(to_numpy(other(TOKENS)), to_numpy(tuned(TOKENS)), atol=1e-6)

    tuned.backbone.embedding.trainable = True
    with pytest.raises(ValueError, match="cannot hold the trainable weights .*embeddings"):
        ka.save_lora(tuned, tmp_path)
    with pytest.raises(ValueError, match="must come from from_huggingface"):
        ka.to_huggingface(tuned, tmp_path)


@pytest.mark.parametrize(
    ("sizes", "options", "changes", "message"),
    [
        ({}, {"use_dora": True}, {}, "use_dora=True"),
        ({}, {}, {"bias": "all"}, "bias='all'"),
        ({}, {}, {"peft_type": "IA3"}, "peft_type='IA3'"),
        ({}, {}, {"init_lora_weights": "pissa"}, "init_lora_weights .* 'pissa'"),
        ({}, {"target_modules": ["q_proj", "embed_tokens"]}, {}, "no place for embed_tokens"),
        ({"num_hidden_layers": 3}, {}, {}, r"no place for layers\.2"),
        ({"intermediate_size": 5}, {}, {}, "gate_proj must be from 24 to 14"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(sizes, options, changes, message, tmp_path):
    model = load(random_peer("LlamaForCausalLM"), tmp_path)
    adapted(random_peer("LlamaForCausalLM", **sizes), tmp_path, **options)
    edit_json(tmp_path / "adapter_config.json", **changes)
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        ka.load_lora(model, tmp_path)
    assert len(model.trainable_weights) == len(before)
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.parametrize("write", [ka.save_lora, ka.to_huggingface])
def test_a_failed_write_leaves_what_was_there(write, tmp_path, monkeypatch):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    model = load(random_peer("GPT2LMHeadModel"), tmp_path / "base")
    ka.enable_lora(model, rank=1)
    write(model, tmp_path / "old")
    (tmp_path / "old/notes.txt").write_text("mine")
    before = files()
    peers.shake_lora(model)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_text", full_disk)
        for folder in ("old", "new"):
            with pytest.raises(OSError, match="No space"):
                write(model, tmp_path / folder)
    assert files() == before

    write(model, tmp_path / "old")
    assert [x.suffix for x in before if files()[x] != before[x]] == [".safetensors"]
    if sys.platform != "win32":
        assert len({path.stat().st_mode for path in (tmp_path / "old").iterdir()}) == 1


def test_a_head_that_transformers_lacks_is_not_written(tmp_path):
    backbone = load(random_peer("BertModel"), tmp_path / "bert")
    own = ka.Classifier(backbone, 2, pooling="mean")
    own.build()
    lacking = load(
        random_peer("BartModel"), tmp_path / "bart", task="token_classification", class_count=2
    )
    for model, message in [(own, "pooling='first'.* 'mean'"), (lacking, "no BartForToken")]:
        with pytest.raises(ValueError, match=message):
            ka.to_huggingface(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
