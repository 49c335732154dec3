"""Windows and images, and their clients."""
