"""Sensor streams and images, converted to `.npz`."""
