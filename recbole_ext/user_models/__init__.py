"""A user's own model class: importing it, trusting it, and noticing that its source has changed."""
