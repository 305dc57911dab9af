"""The programs that are compiled. All have 16 heads of 64, and 16,384 tokens with padding."""

from typing import NamedTuple


class Case(NamedTuple):
    title: str
    kind: str  # a function of `programs`
    implementation: str  # one of ours, or "keras"
    dtype: str = "mixed_bfloat16"
    causal: bool = True
    dropout: float = 0.0
    length: int = 4096
    backends: str = "tensorflow jax"


def _with_dropout(title: str, implementation: str, causal: bool) -> Case:
    title = f"{title}, float32, dropout, {'causal' if causal else 'not causal'}"
    return Case(title, "attention", implementation, "float32", causal, 0.1, backends="tensorflow")


TABLES = {
    "attention": [
        Case("Ours", "attention", "auto"),
        Case("Ours as strips", "attention", "strips"),
        Case("Keras", "attention", "keras"),
        *(
            _with_dropout(title, implementation, causal)
            for causal in (True, False)
            for title, implementation in (("Ours", "auto"), ("Keras", "keras"))
        ),
    ],
    "limits": [
        Case(
            f"{length:,} tokens, {'causal' if causal else 'not causal'}, {path}",
            *("attention", path, "mixed_bfloat16", causal, 0.1, length, "tensorflow"),
        )
        for causal in (True, False)
        for length in (512, 1024, 2048)
        for path in ("dense", "strips")
    ],
    "models": [
        Case("Training step of 12 layers, ours", "training", "auto"),
        Case("Training step of 12 layers, Keras", "training", "keras"),
        Case("Decoding step of 12 layers, ours", "decoding", "auto", "bfloat16"),
        Case("Decoding step of 12 layers, Keras", "decoding", "keras", "bfloat16"),
    ],
}
