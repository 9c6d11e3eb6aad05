"""Puts judged differences into words. Every format shares these."""
