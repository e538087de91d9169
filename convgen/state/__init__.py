"""A model's weights and optimiser state, and the engine that works on them."""
