"""What running live code costs: time against one torch.export, and memory against one forward."""

import contextlib
import copy
import io
import statistics
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from pytest_graphsnap import assert_equivalent, assert_laws
from tests.corpus import zoo

from .timing import cpu_seconds, in_new_process, peak_megabytes, row

#: The zoo's images of 512 pixels and more make no tiny model, and would take minutes.
_LARGEST_INPUT = 3 * 256**2


def export_seconds(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> float | None:
    with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
        return cpu_seconds(lambda: torch.export.export(model, (), inputs), 2)
    return None


def _ratios(name: str) -> tuple[float, float, float] | None:
    model, _, inputs = zoo.build(name)
    model.config.use_cache = False
    if sum(tensor.numel() for tensor in inputs.values()) > _LARGEST_INPUT:
        return None
    if (export := export_seconds(model, inputs)) is None:
        return None
    port, runs = copy.deepcopy(model), 1 if "pixel_values" in inputs else 2
    passing = cpu_seconds(lambda: assert_equivalent(model, port, inputs, weights=dict), runs)
    layers = [m for m in port.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)]
    for layer in layers[len(layers) // 2 :] or port.children():
        layer.register_forward_hook(lambda _, __, out: out + 0.1 if torch.is_tensor(out) else out)

    def failing() -> None:
        try:
            assert_equivalent(model, port, inputs, weights=dict)
        except AssertionError as error:
            assert "first differs at" in str(error)
        else:
            raise AssertionError(f"the fault in {name} passed")

    def laws() -> None:
        with contextlib.suppress(AssertionError):  # Some of these models do break one.
            assert_laws(model, inputs)

    return passing / export, cpu_seconds(failing, runs) / export, cpu_seconds(laws, runs) / export


def _megabytes(what: str) -> float:
    before, ids = peak_megabytes(), torch.randint(50257, (2, 128))
    model = GPT2LMHeadModel(GPT2Config()).eval()
    if what == "forward":
        model.double()(ids)
    else:
        port = copy.deepcopy(model)
        if what == "failing":
            port.transformer.h[7].mlp.act = torch.nn.GELU()
        with contextlib.suppress(AssertionError):
            assert_equivalent(model, port, ids, weights=dict)
    return peak_megabytes() - before


def run() -> bool:
    passing, failing, laws = map(
        statistics.median, zip(*filter(None, map(_ratios, zoo.names()[::3])))
    )
    forward, *ours = (float(in_new_process(__name__, w)) for w in ("forward", "passing", "failing"))
    memory = max(ours) / forward
    return all(
        [
            row(
                "assert_equivalent over one torch.export, median", passing, "<= 0.5", passing <= 0.5
            ),
            row("the same for a located failure", failing, "<= 2", failing <= 2),
            row("laws=True over one torch.export, median", laws, "<= 0.5", laws <= 0.5),
            row(
                "assert_equivalent's memory over GPT-2's float64 forward",
                memory,
                "<= 4",
                memory <= 4,
            ),
        ]
    )


if __name__ == "__main__":
    print(_megabytes(sys.argv[1]))
