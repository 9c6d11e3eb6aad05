"""Matching, changes, and the gate's verdict."""
