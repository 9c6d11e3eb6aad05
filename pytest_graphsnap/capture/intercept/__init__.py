"""Intercepts what the model calls, and puts it on the tapes."""
