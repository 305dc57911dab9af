"""The one writer of exports, checkpoints and adapters, which appear whole or not at all."""
