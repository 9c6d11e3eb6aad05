"""Each question that the product asks, as a relation for `verify` to answer."""
