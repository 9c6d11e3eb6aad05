"""Models whose weights are on the meta device."""
