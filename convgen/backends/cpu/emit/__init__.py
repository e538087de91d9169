"""Prints C."""
