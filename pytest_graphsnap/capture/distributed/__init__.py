"""Process groups, collectives, and the wrappers that use them."""
