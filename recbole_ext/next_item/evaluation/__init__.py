"""Ranking protocols and their metrics."""
