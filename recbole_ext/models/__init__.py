"""One file per model. Shape letters are listed in docs/architecture.md."""
