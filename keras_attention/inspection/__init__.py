"""Reading a model's attention weights and paths, and drawing the weights."""
