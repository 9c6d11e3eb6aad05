"""Follows what becomes of an optimizer's rates and parameters after its recorded step."""

from __future__ import annotations

from torch.optim import Optimizer


class OptimizerHistory:
    def __init__(self, optimizer: Optimizer) -> None:
        #: Whether a snapshot holds its whole schedule, or its rates follow a metric.
        self.scheduled = False
        self._last, self._changes = _state(optimizer), 0

    def changes(self, optimizer: Optimizer) -> list[str]:
        """Return what changed since the last step. Of new rates, only the 1st, 2nd, 4th, ..."""
        (old_rates, old_trained), (rates, trained) = self._last, _state(optimizer)
        self._last = rates, trained
        found = [f"{trained} trained tensors"] if trained != old_trained else []
        if rates != old_rates and not self.scheduled:
            self._changes += 1
            if self._changes.bit_count() == 1:
                found.append("lr " + ", ".join(dict.fromkeys(f"{rate:.6g}" for rate in rates)))
        return found


def _state(optimizer: Optimizer) -> tuple[list[float], int]:
    """Return the rates and the number of trained tensors. A tensor rate would wait for the GPU."""
    groups = optimizer.param_groups
    rates = [rate for group in groups if isinstance(rate := group.get("lr"), float | int)]
    return rates, sum([weight.requires_grad for group in groups for weight in group["params"]])
