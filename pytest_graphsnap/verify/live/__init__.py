"""Runs the user's own code for a relation, and finds where two runs part.

A `Subject` (subject.py) is a callable with all the tensors that it holds. It runs in float64
(widening.py) on other weights and inputs (random_values.py, variations.py), and puts everything
back. Its results are paired with another run's (returned.py) and compared (closeness.py). If they
differ, both run again under a `Tracer` (trace.py), and `locate` (locate.py) gives a `Parting`
(places.py, which does not import torch). reference_trials.py has the trials that ports and
shardings share, and disagreement.py what they find.
"""
