"""Layered YAML settings, validated before any work starts."""
