"""Loading by name from a cache, with the hub out of reach."""

import shutil

import pytest

import keras_attention as ka
from tests.convert.peers import random_peer, relative_error

pytestmark = pytest.mark.slow
hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where `hf download us/tiny --cache-dir tmp_path` puts the files."""
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--us--tiny", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


def test_shards_without_a_generation_config_load_offline(snapshot, tmp_path):
    peer = random_peer("LlamaForCausalLM", pad_token_id=0)
    peer.save_pretrained(snapshot, max_shard_size=9000)
    (snapshot / "generation_config.json").unlink()
    assert relative_error(ka.from_huggingface("us/tiny", cache_dir=tmp_path), peer) < 1e-5

    next(snapshot.glob("model-00002*")).unlink()
    with pytest.raises(ValueError, match="has no model-00002.* out of reach"):
        ka.from_huggingface("us/tiny", cache_dir=tmp_path)
    shutil.rmtree(snapshot)
    with pytest.raises(hub.errors.LocalEntryNotFoundError):
        ka.from_huggingface("us/tiny", cache_dir=tmp_path)


def test_a_subfolder_and_a_token(snapshot, tmp_path, monkeypatch):
    def download(*args, **options):
        tokens.add(options["token"])
        return original(*args, **options)

    tokens, original, peer = set(), hub.hf_hub_download, random_peer("GPT2LMHeadModel")
    monkeypatch.setattr(hub, "hf_hub_download", download)
    peer.save_pretrained(snapshot / "text")
    by_name = ka.from_huggingface("us/tiny", subfolder="text", token="made-up", cache_dir=tmp_path)
    for model in (by_name, ka.from_huggingface(snapshot, subfolder="text")):
        assert relative_error(model, peer) < 1e-5
    assert tokens == {"made-up"}
