"""Gathers the evidence by which a difference may pass: evaluation, or another that explains it.

Evaluation uses these terms:

- A *cut* (cuts.py) is a pair of matched nodes whose results are taken as equal by what follows.
- A *target* (targets.py) is a value of each graph that has to be shown equal.
- A *region* (subgraphs.py) is the nodes of both graphs between a target and the cuts before it.

If every target is equal, given the cuts before it, the graphs compute the same. So a bad match
can only fail. extraction.py writes a region as a `Rewrite` for `relations.rewrite` to evaluate. A
target that differs is tried again in a larger region (upstream.py, downstream.py), and rewrites.py
hands each difference the answer for its region.
"""
