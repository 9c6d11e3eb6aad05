"""Bounds on what is recorded and read. A snapshot from a pull request is untrusted."""

MAX_BYTES = 32 * 2**20
MAX_NODES = 1_000_000
MAX_STATE = 1_000_000
#: Of module calls, blocks and values.
MAX_NESTING = 64
MAX_PATH = 1_000
#: Arguments and their parts, over all the unfolded nodes.
MAX_VALUES = 20 * MAX_NODES
