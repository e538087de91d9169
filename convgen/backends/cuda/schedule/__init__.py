"""Packs kernels into launches, and places their buffers."""
