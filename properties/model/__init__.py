"""Defaults of each model."""
