"""What we know of torch itself: its functions, its tensors and its private parts."""
