"""The frozen graph and what is stored beside it, with traversals and the table of operations."""
