"""The rules that shape a file. Each holds exactly, for every input and its gradient."""

from ..engine import Rules
from . import axis_rules, bias, dialects, indexing, layers, spelling

RULES = Rules(spelling.RULES, layers.RULES, dialects.RULES, axis_rules.RULES, indexing.RULES)
SPLIT_BIAS_RULES = Rules(RULES, bias.RULES)
