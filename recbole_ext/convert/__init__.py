"""Raw downloads and exports to data sets."""
