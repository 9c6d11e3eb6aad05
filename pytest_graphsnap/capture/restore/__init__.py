"""Undoes what a run changed. Nothing that observes depends on it."""
