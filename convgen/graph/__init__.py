"""Tensors, the primitives that make them, and the target-independent passes over them."""
