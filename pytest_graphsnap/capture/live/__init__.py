"""Records the calls of a running program, which must not notice. Nothing is undone here."""
