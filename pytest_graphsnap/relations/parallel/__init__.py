"""Holds a model that is spread over ranks against the same model on one.

For each trial, sharding_check.py runs the reference here and has launch.py start the ranks. Each
does its `Job` (rank_run.py) and tells of its collectives (traffic.py), which call_log.py matches
with those of the others. shards.py finds which part of a weight a rank holds, and compares it. If
values differ, the ranks' traces are joined (joined_trace.py) to find where. What is found is plain
data (rank_findings.py).
"""
