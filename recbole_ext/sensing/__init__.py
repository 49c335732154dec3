"""Encoders of sensor windows and images, the ALP layer, and their pre-training."""
