"""Paired tests over users and seeds."""
