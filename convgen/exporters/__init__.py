"""Writes trained models in other forms."""
