"""Follows the values of a running program for `graphsnap compare`, from first tensor to last."""
