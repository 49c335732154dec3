"""Defaults of each known data set."""
