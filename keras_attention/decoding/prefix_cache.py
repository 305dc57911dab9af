"""What one call of a language model leaves for the next."""

from typing import Any


class PrefixCache:
    """Keeps the keys and values of a language model's last call, for `prefix_cache=`.

    The next call reads only what follows the longest prefix that a prompt shares with a row of the
    last call, its new tokens included. The tokens that come out are those without it: after an
    edited history, another model, new weights or an interruption, it reuses less or nothing. A
    window's cache that has dropped tokens serves only a text that goes on from its very end. Keep
    one for each conversation, and use it from one thread at a time.

    Attributes:
        reused_lengths: for each row of the last call, how many tokens it did not have to read.

    Example:
        >>> model = ka.LanguageModel(11, model_size=8, head_count=2, layer_count=1)
        >>> cache = ka.decoding.PrefixCache()
        >>> options = {"max_new_tokens": 1, "prefix_cache": cache, "jit_compile": False}
        >>> _ = model.generate([[3, 4, 5]], **options), model.generate([[3, 4, 6, 7]], **options)
        >>> cache.reused_lengths
        [2]
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget the last call, and free its memory."""
        self.reused_lengths: list[int] = []
        self._last: Any = None  # A `LastCall` of `generation/prefix_reuse.py`.
