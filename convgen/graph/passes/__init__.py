"""Transformations of the graph that both targets share."""
