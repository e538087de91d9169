"""Reads other tools' models."""
