"""Prints CUDA."""
