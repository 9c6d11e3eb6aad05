"""Writes keep their order against the reads of every tensor that may share their storage."""

import torch

from tests.support import Net, both, floats


def test_a_flat_tensor_that_spans_several_buffers():
    def build(write_first):
        def forward(self, x):
            if write_first:
                self.flat.mul_(2)
            y = x * self.second
            if not write_first:
                self.flat.mul_(2)
            return y

        model = Net(forward, flat=torch.ones(2, 4))
        model.register_buffer("first", model.flat[0])
        model.register_buffer("second", model.flat[1])
        return model

    found = both(build, floats(4))
    assert found and "now runs after the in-place write" in str(found)
