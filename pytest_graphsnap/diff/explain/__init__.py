"""Gathers the evidence by which a difference may pass: evaluation, or another that explains it."""
