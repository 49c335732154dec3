"""Federated learning algorithms for sensing, one in each file."""
