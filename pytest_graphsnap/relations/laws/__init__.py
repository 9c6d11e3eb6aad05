"""What has to hold of a model by itself. Each law compares the model with another run of it."""
