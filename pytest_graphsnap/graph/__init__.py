"""The frozen graph, its invariants and its regions."""
