"""Protocols, candidates, ranks and RecBole's metrics."""
