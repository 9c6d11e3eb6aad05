"""The relation between a region of the stored graph and the region that replaced it.

sides.py defines a `Rewrite`, and needs no torch. evaluate.py turns one into a `Relation`.
"""
