"""Tensor functions, each with a plain reference and a fast form."""
