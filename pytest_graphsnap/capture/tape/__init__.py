"""The nodes of a run, as it makes them."""
