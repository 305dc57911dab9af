"""Argument checks, configs and optional imports. Nothing here knows of attention."""
