"""Item text as vectors."""
