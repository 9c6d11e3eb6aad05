"""The checks that are applied to each trial. Each is a function of one `Experiment`.

A relation lists those that it wants. `same_shapes` comes before any that compare values.
"""

from .effects import same_draws, same_writes
from .gradients import same_gradients
from .results import same_results, same_shapes

#: That the sides are the same in exact arithmetic.
EXACT = (same_shapes, same_results, same_writes, same_draws, same_gradients)
