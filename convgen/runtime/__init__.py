"""Loads and runs generated code. Nothing here imports a compiler stage."""
