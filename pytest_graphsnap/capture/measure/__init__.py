"""Listeners that measure a run."""
