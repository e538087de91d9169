"""Trains a grid of settings."""
