"""Five regressions and three refactors in each of three real training stacks."""

from functools import cache

import pytest
import torch

from pytest_graphsnap import capture, diff
from tests.support import parse, unseen
from tests.training.stacks import with_accelerate, with_lightning, with_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

REGRESSIONS = [
    (with_trainer, {"weight_decay": 0.0}, "every parameter: weight_decay: 0.1 -> 0.0"),
    (with_trainer, {"max_grad_norm": 0}, "clip_grad_norm_ is no longer called"),
    (with_trainer, {"warmup_steps": 10}, "the schedule's lr at step 1: 5e-07 -> 5e-06"),
    (with_trainer, {"lora": {"lora_alpha": 16}}, "torch.mul(default, 8.0)"),
    (with_trainer, {"lora": {"target_modules": ["q_proj"]}}, "v_proj.lora_A"),
    (with_lightning, {"interval": "epoch"}, "scheduler.step is no longer called"),
    (with_lightning, {"frozen": 1}, "net.embed.weight gets a gradient and is never updated"),
    (with_lightning, {"betas": (0.9, 0.95)}, "betas[1]: 0.999 -> 0.95"),
    (with_lightning, {"trainer": {"accumulate_grad_batches": 2}}, "backward runs 2 times"),
    (
        with_lightning,
        {"trainer": {"gradient_clip_algorithm": "value"}},
        "clip_grad_value_ is now called",
    ),
    (with_accelerate, {"actions": "backward clip step schedule"}, "zero_grad is no longer called"),
    (
        with_accelerate,
        {"actions": "backward step clip schedule zero"},
        "optimizer.step now runs before",
    ),
    (with_accelerate, {"actions": "plain_backward clip step schedule zero"}, "torch.div("),
    (with_accelerate, {"parts": 1}, "optimizer.step is called at one more place"),
    (with_accelerate, {"total": 2000}, "the schedule's lr at step 200"),
]
REFACTORS = [
    (with_trainer, {"optim": "adamw_torch"}),
    (with_trainer, {"logging_steps": 1}),
    (with_trainer, {"lora": {"target_modules": r".*\.[qv]_proj"}}),
    (with_lightning, {"foreach": True}),
    (
        with_lightning,
        {
            "logs": True,
            "trainer": {"barebones": False, "logger": False, "enable_checkpointing": False},
        },
    ),
    (with_lightning, {"trainer": {"gradient_clip_algorithm": "norm", "max_epochs": 3}}),
    (with_accelerate, {"fused": True}),
    (with_accelerate, {"actions": "backward clip step zero schedule"}),
    (with_accelerate, {"actions": "backward log clip step schedule zero"}),
]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("runs"))

    def record(stack, **edit):
        torch.manual_seed(len(edit))
        graph = capture(*stack(folder, **edit))
        assert not unseen(graph)
        return graph

    stored = cache(lambda stack: parse(record(stack).code))
    with pytest.MonkeyPatch.context() as patch:
        # Its collection of garbage takes longer than all the rest.
        patch.setattr("accelerate.utils.memory.clear_device_cache", lambda **_: None)
        yield lambda stack, edit: diff(stored(stack), record(stack, **edit))


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "edit", "words"), REGRESSIONS)
def test_a_regression_fails(compared, stack, edit, words):
    found = compared(stack, edit)
    assert found and words in str(found), str(found)


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "edit"), REFACTORS)
def test_a_refactor_passes(compared, stack, edit):
    found = compared(stack, edit)
    assert not found, str(found)
