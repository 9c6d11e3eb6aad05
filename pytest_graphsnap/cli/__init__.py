"""The `graphsnap` command."""
