"""Federated activity and image recognition: FedAli and its baselines."""
