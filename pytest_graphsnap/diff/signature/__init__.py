"""Says when two differences are the same edit: in two layers, two conditions or two models.

The *signature* of a difference leaves out sizes and module paths. So a new `x * 2` has one
signature in every layer and at every width, and a new `x * 3` has another. A report makes one
entry of equal signatures. In doubt they differ, since one entry too many hides nothing.

`Signatures` in signatures.py is the way in. It has node_forms.py describe an edit to a node, and
other_forms.py any other.
"""
