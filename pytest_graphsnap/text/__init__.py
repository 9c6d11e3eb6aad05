"""The snapshot file: fold and write; parse and unfold."""
