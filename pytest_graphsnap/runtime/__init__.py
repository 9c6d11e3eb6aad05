"""A graph back into torch."""
