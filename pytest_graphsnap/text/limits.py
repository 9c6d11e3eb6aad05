"""Bounds on what is recorded and read. A snapshot from a pull request is untrusted.

They are set for two files to be compared in 1 GB, which `python -m benchmarks limits` checks.
"""

#: Operations that one run may record. What it stores of them must be within the rest.
MAX_NODES = 1_000_000

MAX_BYTES = 32 * 2**20
#: Python's parser needs about 500 bytes for each.
MAX_TOKENS = 1_250_000
#: Of module calls, blocks and values.
MAX_NESTING = 64
#: The characters and the parts of one path.
MAX_PATH, MAX_DEPTH = 1_000, 2 * MAX_NESTING
#: Statements that one graph runs. Each node may bring a call and a return with it.
MAX_STEPS = 1_000_000

#: The size of everything in a file, unfolded, in nodes.
MAX_SIZE = 165_000
#: What else counts as a share of a node, by the memory that it takes to compare.
MODULE, ROW, VALUE = 1 / 2, 1 / 3, 1 / 16
#: These count wherever a path is used.
PATH_PART, PATH_CHARACTER = 1 / 64, 1 / 512
