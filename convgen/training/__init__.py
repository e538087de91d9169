"""The training loop, and the data and weights that it starts from."""
