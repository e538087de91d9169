"""Chooses an algorithm and a tile for each kernel."""
