"""The engine that answers whether two computations agree.

A `Relation` (relation.py) is two computations over the same leaves, which are the tensors that a
trial may choose. `verify` (search.py) runs both on each `Trial` (trials.py, samples.py), applies
the relation's checks (checks/), and returns an `Answer` (answer.py). answer.py and leaves.py do
not import torch.
"""
