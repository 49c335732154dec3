"""Blocks that models share. All work on packed tokens."""
