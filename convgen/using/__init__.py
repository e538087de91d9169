"""Putting a model to use: predicting, evaluating, reporting and sweeping."""
