"""How long a user waits: compiling, streaming, caches, int8 and served encoders."""
