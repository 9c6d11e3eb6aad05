"""The rules that shape a file. Each holds exactly, for every input and its gradient."""

from ..engine import Rules
from . import axes, bias, dialects, indexing, layers, spelling

RULES = Rules(
    spelling.RULES, layers.RULES, dialects.RULES, axes.RULES, indexing.RULES, remembering=True
)
SPLIT_BIAS_RULES = Rules(RULES, bias.RULES, remembering=True)
