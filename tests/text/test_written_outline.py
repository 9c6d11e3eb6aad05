"""The outline that the writer makes edits to is the one that the reader applies them to."""

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.text.edits import edited, outline
from pytest_graphsnap.text.general_code import GeneralCode, functions_at
from pytest_graphsnap.text.written_outline import written_outline
from tests.support import Net, floats
from tests.text.test_folding import block, refine


def untidy(self, images_with_a_long_name, another_batch_with_a_long_name, a_third_long_name=2):
    y = self.conv(images_with_a_long_name) * images_with_a_long_name.shape[-1] ** -0.5
    with torch.no_grad():
        y[:, 0] = another_batch_with_a_long_name.sum()
    self.last = y
    return {f'it\'s\n{at} SIZE: "long" key': (y + at, y.flatten(1)) for at in range(4)}


CASES = {
    "loops": lambda: (Net(refine, cell=block()), (floats(2, 5, 8),), {"backward": True}),
    "untidy": lambda: (Net(untidy, conv=nn.Conv2d(3, 4, 3, 2)), (floats(2, 3, 9, 9),) * 2, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_statement_by_statement_gives_the_outline_of_the_whole(name):
    model, inputs, options = CASES[name]()
    only = {"float16": False, "bfloat16": False, "autocast": False}
    general = GeneralCode(capture(model, inputs, vary=only, **options)._snapshot)
    assert "SIZE." in general.code
    for sizes in (general.sizes, {name: size + 4 for name, size in general.sizes.items()}):
        whole = outline(functions_at(general.code, sizes).values())
        assert written_outline(general.code, sizes) == whole


def test_an_edit_of_a_range_that_runs_backwards_is_refused():
    old = {"f": ["a = 1", "b = 2", "c = 3", "return c"]}
    assert edited(old, {"f: a..c": ["c = 4"]}) == {"f": ["c = 4", "return c"]}
    with pytest.raises(ValueError, match="ends before it begins"):
        edited(old, {"f: c..a": ["c = 4"]})
