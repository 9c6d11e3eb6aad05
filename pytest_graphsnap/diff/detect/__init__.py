"""Finds every difference between two matched recordings, and drops none."""
