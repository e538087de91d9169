"""Compiles and runs generated CUDA."""
