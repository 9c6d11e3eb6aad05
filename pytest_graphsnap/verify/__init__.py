"""The engine that answers whether two computations agree."""
