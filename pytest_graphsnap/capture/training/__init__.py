"""The backward pass, and the joint graph."""
