"""Raw downloads and exports to atomic files."""
