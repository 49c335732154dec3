"""Federated learning algorithms for sensing."""
