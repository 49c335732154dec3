"""Federated training. Strategies say what is computed, engines move messages, and one loop runs the rounds."""
