"""Run folders and their life cycle: train, resume and load. This package knows no task."""
