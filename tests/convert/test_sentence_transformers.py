"""Each file of sentence-transformers is followed and written back, or refused by name."""

import json
import shutil

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.convert.peers import edit_json, random_peer
from tests.helpers import to_numpy
from tests.text.peers import write_wordpiece

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]
pytest.importorskip("tensorflow_text")
peer_library = pytest.importorskip("sentence_transformers")

TEXTS = ["A Good film!", "bad", "a b c . " * 3 + "good films " * 6]
FIRST, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"


def modules(*steps, first="", package="sentence_transformers.models"):
    paths = [first, *(f"{index}_{step}" for index, step in enumerate(steps, 1))]
    steps = ("Transformer", *steps)
    return [
        {"name": step, "path": path, "type": f"{package}.{step}"}
        for step, path in zip(steps, paths, strict=True)
    ]


def write(folder, files, class_name="BertModel", **config):
    usual = {"modules.json": modules("Pooling", "Normalize"), POOLING: {"embedding_dimension": 24}}
    for name, content in (usual | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    home = folder / (usual | files)["modules.json"][0]["path"]
    random_peer(class_name, num_hidden_layers=1, **config).save_pretrained(home)
    write_wordpiece(home, do_lower_case=False, model_max_length=512)
    return home


def copy_tokenizer(source, target):
    for name in ("vocab.txt", "tokenizer_config.json"):
        shutil.copy(source / name, target)


def embeddings(folder):
    tokenizer = ka.text.Tokenizer.from_huggingface(folder)
    return to_numpy(ka.from_huggingface(folder, task="embedding")(tokenizer(TEXTS)))


FOLLOWED = {
    "the length of the positions": {},
    "an older name": {
        "sentence_xlm-roberta_config.json": {"max_seq_length": 7, "do_lower_case": True}
    },
    "the tokenizer's arguments": {
        FIRST: {
            "max_seq_length": 7,
            "tokenizer_args": {"model_max_length": 9, "truncation_side": "left"},
        }
    },
    "a subfolder": {
        "modules.json": modules("Pooling", first="0_Transformer"),
        f"0_Transformer/{FIRST}": {"max_seq_length": 7},
    },
    "a prompt that is not the default": {SETTINGS: {"prompts": {"query": "good "}}},
    "a default prompt and a smaller size": {
        SETTINGS: {
            "prompts": {"find": "good film"},
            "default_prompt_name": "find",
            "truncate_dim": 5,
        }
    },
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_setting_is_followed_and_written_back_after_a_keras_file(case, tmp_path):
    source, again = tmp_path / "source", tmp_path / "again"
    home = write(source, FOLLOWED[case])
    peer = peer_library.SentenceTransformer(str(source))
    np.testing.assert_allclose(embeddings(source), peer.encode(TEXTS), atol=1e-5)

    ka.from_huggingface(source, task="embedding").save(tmp_path / "model.keras")
    ka.to_huggingface(keras.saving.load_model(tmp_path / "model.keras"), again)
    copy_tokenizer(home, again)
    written = peer_library.SentenceTransformer(str(again))
    np.testing.assert_allclose(written.encode(TEXTS), peer.encode(TEXTS), atol=1e-5)
    assert written.prompts == peer.prompts


def test_the_files_that_sentence_transformers_writes_today(tmp_path):
    write(tmp_path / "old", {POOLING: {"embedding_dimension": 24, "pooling_mode": "max"}})
    peer = peer_library.SentenceTransformer(str(tmp_path / "old"))
    peer.max_seq_length = 8
    peer.save(str(tmp_path / "new"), create_model_card=False)
    np.testing.assert_allclose(embeddings(tmp_path / "new"), peer.encode(TEXTS), atol=1e-5)


def test_a_cross_encoder_cuts_its_pairs_as_before_when_it_is_written_back(tmp_path):
    source, again = tmp_path / "source", tmp_path / "again"
    files = {
        "modules.json": modules(),
        FIRST: {"transformer_task": "sequence-classification", "max_seq_length": 9},
        SETTINGS: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity"},
    }
    write(source, files, "BertForSequenceClassification", num_labels=1)
    model = ka.from_huggingface(source, task="classification")
    logits = to_numpy(model(ka.text.Tokenizer.from_huggingface(source)(TEXTS, TEXTS[::-1])))
    ka.to_huggingface(model, again)
    copy_tokenizer(source, again)
    for folder in (source, again):
        scores = peer_library.CrossEncoder(str(folder)).predict(
            [*zip(TEXTS, TEXTS[::-1], strict=True)]
        )
        np.testing.assert_allclose(logits[:, 0], scores, atol=1e-5)


def test_no_file_of_an_older_embedding_model_applies_to_the_new_one(tmp_path):
    old = write(tmp_path / "old", {FIRST: {"max_seq_length": 5}, SETTINGS: {"truncate_dim": 3}})
    model = ka.from_huggingface(old)
    ka.to_huggingface(model, old)  # They are this model's own.
    assert ka.text.Tokenizer.from_huggingface(old).max_length == 5

    (new := write(tmp_path / "new", {})).joinpath("modules.json").unlink()
    model = ka.from_huggingface(new, task="embedding")
    ka.to_huggingface(model, old)
    expected = model(ka.text.Tokenizer.from_huggingface(new, max_length=19)(TEXTS))
    found = peer_library.SentenceTransformer(str(old)).encode(TEXTS)
    np.testing.assert_allclose(found, to_numpy(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": modules("Pooling", package="own")}, "own.Transformer"),
        ({SETTINGS: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({FIRST: {"config_args": {"hidden_act": "relu"}}}, "hidden_act of config_kwargs"),
        ({FIRST: {"model_kwargs": {"variant": "small"}}}, "variant of model_kwargs"),
        ({FIRST: {"processor_kwargs": {"add_eos_token": True}}}, "add_eos_token"),
        ({FIRST: {"processing_kwargs": {"text": {"max_length": 4}}}}, "processing_kwargs"),
        ({FIRST: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({FIRST: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({FIRST: {"modality_config": {"message": {}}}}, "'message' of modality_config"),
        ({FIRST: {"modality_config": {"text": {"method_output_name": "x"}}}}, "method_output_name"),
        ({POOLING: {"include_prompt": False}}, "include_prompt"),
        (
            {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}},
            "module_input_name",
        ),
    ],
)
def test_any_other_setting_is_refused(files, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        ka.from_huggingface(tmp_path, task="embedding")


def test_a_module_outside_the_folder_and_an_unknown_prompt_are_refused(tmp_path):
    write(tmp_path, {SETTINGS: {}})
    edit_json(tmp_path / SETTINGS, default_prompt_name="passage")
    with pytest.raises(ValueError, match="default_prompt_name .* Received 'passage'"):
        ka.text.Tokenizer.from_huggingface(tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps(modules(first="../other")))
    with pytest.raises(ValueError, match="a path within that folder"):
        ka.text.Tokenizer.from_huggingface(tmp_path)


def test_a_task_that_was_added_later_keeps_the_settings_of_its_folder(tmp_path):
    write(tmp_path, FOLLOWED["an older name"])
    expected = peer_library.SentenceTransformer(str(tmp_path)).encode(TEXTS)
    model = ka.SentenceEncoder(ka.from_huggingface(tmp_path))
    model.build()
    ka.to_huggingface(model, tmp_path)
    np.testing.assert_allclose(embeddings(tmp_path), expected, atol=1e-4)
