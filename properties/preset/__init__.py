"""Named sets of settings, such as a paper's own."""
