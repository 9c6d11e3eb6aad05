"""Model to graph: records one real run of a model."""
