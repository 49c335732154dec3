"""FedAli and its baselines, one strategy to a file."""
