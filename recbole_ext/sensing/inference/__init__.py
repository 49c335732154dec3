"""A finished sensing run at work on new samples."""
