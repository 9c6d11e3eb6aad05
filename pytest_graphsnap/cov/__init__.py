"""Coverage: which of a package's model code the snapshots reach."""
