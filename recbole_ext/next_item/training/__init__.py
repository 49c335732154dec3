"""The training loop of next-item models."""
