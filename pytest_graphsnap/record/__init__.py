"""Records a command that knows nothing of us, here or at another revision."""
