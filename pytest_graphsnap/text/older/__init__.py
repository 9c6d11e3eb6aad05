"""Reads snapshots in the formats of earlier releases, and compares new recordings with them."""
