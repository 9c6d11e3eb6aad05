"""Typed differences in, a verdict out, and no prose: match, detect, explain, judge."""
