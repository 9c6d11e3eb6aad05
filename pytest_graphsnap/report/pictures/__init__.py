"""Draws graphs and their differences: scenes, DOT, the module tree, and code side by side."""
