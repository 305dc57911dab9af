"""The parts of `examples/pronounce.py`."""
