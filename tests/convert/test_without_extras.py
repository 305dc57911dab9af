"""Importing needs neither torch nor transformers, and reloading needs no extra at all."""

import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.convert.peers import TOKENS, random_peer, torch

SCRIPT = """
import sys

class Uninstalled:  # Keras itself imports some of these if it finds them.
    def find_spec(name, *_):
        if name in ("torch", "transformers", "huggingface_hub"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Uninstalled)
import keras, numpy as np, keras_attention as ka

kinds = sys.argv[1:]
assert "safetensors" not in sys.modules
for kind in kinds:
    ka.from_huggingface(kind).save(f"{kind}.keras")
sys.modules["safetensors"] = None  # Importing it now fails.
for kind in kinds:
    model, tokens = keras.saving.load_model(f"{kind}.keras"), np.load("tokens.npy")
    inputs = {"encoder_tokens": tokens, "decoder_tokens": tokens} if "T5" in kind else tokens
    np.save(f"{kind}.npy", keras.ops.convert_to_numpy(model(inputs)))
assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="the backend imports torch")
def test_import_save_and_reload_in_a_bare_process(tmp_path, monkeypatch, request):
    peers = [
        random_peer("BertModel", num_hidden_layers=1),
        random_peer("GPT2LMHeadModel", n_layer=1),
        random_peer("LlamaForCausalLM", num_hidden_layers=1, rope_parameters=YARN).bfloat16(),
        random_peer("T5ForConditionalGeneration", feed_forward_proj="gated-gelu"),
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    np.save("tokens.npy", TOKENS)
    kinds = [type(peer).__name__ for peer in peers]
    for kind, peer in zip(kinds, peers, strict=True):
        peer.save_pretrained(kind)
    subprocess.run([sys.executable, "-c", SCRIPT, *kinds], check=True)

    tokens = torch.tensor(TOKENS)
    for kind, peer in zip(kinds, peers, strict=True):
        extra = {"decoder_input_ids": tokens} if "T5" in kind else {}
        expected = peer.from_pretrained(kind, dtype=torch.float32)(tokens, **extra)[0].detach()
        np.testing.assert_allclose(np.load(f"{kind}.npy"), expected, atol=2e-5, err_msg=kind)
