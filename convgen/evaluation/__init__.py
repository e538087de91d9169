"""Scores and reports for a trained model."""
