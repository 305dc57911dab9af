"""Reading from the hub, and writing folders that appear whole or not at all."""
