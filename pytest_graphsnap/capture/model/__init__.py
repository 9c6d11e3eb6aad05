"""What a model and its inputs hold, found without running anything."""
