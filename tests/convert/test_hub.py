"""Loading by name, when the hub is out of reach or cannot answer."""

import functools
import http.server
import json
import threading

import pytest

import keras_attention as ka
from keras_attention.files.hub import Folder
from tests.convert.peers import random_peer, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]
hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where `hf download us/tiny --cache-dir tmp_path` puts the files."""
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--us--tiny", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


def note_as_absent(snapshot, *files):
    """As the client does when the hub says that there is no such file."""
    for file in files:
        path = snapshot.parents[1] / ".no_exist" / snapshot.name / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_offline_a_file_is_absent_only_if_the_cache_knows_it(snapshot, tmp_path):
    peer = random_peer("LlamaForCausalLM")
    peer.save_pretrained(snapshot, max_shard_size=9000)
    (snapshot / "generation_config.json").unlink()
    for file in ("generation_config.json", "adapter_config.json", "model.safetensors"):
        with pytest.raises(FileNotFoundError, match=f"out of reach.* {file} of us/tiny"):
            ka.from_huggingface("us/tiny", cache_dir=tmp_path)
        note_as_absent(snapshot, file)
    assert relative_error(ka.from_huggingface("us/tiny", cache_dir=tmp_path), peer) < 1e-5

    next(snapshot.glob("model-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="out of reach.* model-00002"):
        ka.from_huggingface("us/tiny", cache_dir=tmp_path)


@pytest.mark.skipif(not hasattr(hub, "get_cached_repo_tree"), reason="needs a newer client")
def test_offline_the_list_of_files_that_a_download_leaves_is_believed(snapshot, tmp_path):
    listing = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
    listing.parent.mkdir()
    files = {"modules.json": {"size": 2, "blob_id": "b" * 40}}
    listing.write_text(json.dumps({"format_version": 1, "files": files}))
    folder = Folder("us/tiny", None, cache_dir=tmp_path)
    assert folder.find("adapter_config.json") is None
    with pytest.raises(FileNotFoundError, match="modules.json"):
        folder.find("modules.json")


@pytest.mark.parametrize("status", [403, 404, 429, 503])
def test_of_the_hubs_errors_only_404_means_that_a_file_is_absent(status, tmp_path, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits, and tries again.
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr(hub, "hf_hub_download", download)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            folder = Folder("us/tiny", None, token=False, cache_dir=tmp_path)
            if status == 404:
                assert folder.json("modules.json") == {}
            else:
                with pytest.raises(FileNotFoundError, match=f"status {status}.* modules.json"):
                    folder.json("modules.json")
        finally:
            server.shutdown()


def test_a_subfolder_and_a_token(snapshot, tmp_path, monkeypatch):
    def download(*args, **options):
        tokens.add(options["token"])
        return original(*args, **options)

    tokens, original, peer = set(), hub.hf_hub_download, random_peer("GPT2LMHeadModel")
    monkeypatch.setattr(hub, "hf_hub_download", download)
    peer.save_pretrained(snapshot / "text")
    note_as_absent(snapshot, "text/adapter_config.json")
    by_name = ka.from_huggingface("us/tiny", subfolder="text", token="made-up", cache_dir=tmp_path)
    for model in (by_name, ka.from_huggingface(snapshot, subfolder="text")):
        assert relative_error(model, peer) < 1e-5
    assert tokens == {"made-up"}
