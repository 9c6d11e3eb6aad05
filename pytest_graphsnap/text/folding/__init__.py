"""Turns a flat graph into Python functions in which what repeats is written once.

The steps are `fold`, `lines`, `repeats` and `loops`, `blocks`, and `emit`. Their terms:

- A *body* is the statements of a module call. Calls that do exactly the same share one.
- A *line* is a statement taken apart into a *pattern*, *holes* and numbers. In
  `up = F.linear(x, self.layers[3].weight)`, the holes are `up` and `x`, the number is 3, and the
  pattern is the rest.
- A *stretch* is a run of lines whose patterns repeat, and each repetition is a *round*. It is
  rolled into a loop, which is one line again.
- A *run* is the neighbouring rounds that call the same blocks. A stack with an odd layer has
  several, and each is written as one `for`.
- A *block* is a function of the file. Bodies that differ only in numbers share one.
"""
