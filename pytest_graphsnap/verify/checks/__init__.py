"""The checks that a relation can apply to each trial. Each is a function of one `Experiment`."""
