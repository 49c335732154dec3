"""Federated click-through rate prediction: MRFF and its baselines."""
