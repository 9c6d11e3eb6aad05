"""What it costs to evaluate one rewrite in each layer of Llama 405B, from two files."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama as llama

from pytest_graphsnap import capture, diff, weightless
from tests.corpus import zoo

from .timing import cpu_seconds, in_new_process, peak_megabytes, row


def _fused_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


def _written_out_mlp(mlp: Any, x: torch.Tensor) -> Any:
    gate = mlp.gate_proj(x)
    return mlp.down_proj(mlp.up_proj(x) * gate.sigmoid() * gate)


def _rotated_by_rolling(x: torch.Tensor) -> torch.Tensor:
    low, high = x.roll(x.shape[-1] // 2, -1).chunk(2, -1)
    return torch.cat((-low, high), -1)


REWRITES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "a fused norm": partial(patch.object, llama.LlamaRMSNorm, "forward", _fused_norm),
    "a written-out SiLU": partial(patch.object, llama.LlamaMLP, "forward", _written_out_mlp),
    "another rotation": partial(patch.object, llama, "rotate_half", _rotated_by_rolling),
}


def _measure(old: str, new: str) -> tuple[float, float]:
    def compare() -> None:
        found = diff(old, new)
        assert not found and "rewritten" in str(found), found

    imports = peak_megabytes()
    return cpu_seconds(compare, 1), peak_megabytes() - imports


def run() -> bool:
    with weightless():
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    tokens, met = torch.zeros(1, 128, dtype=torch.long), []
    with TemporaryDirectory() as folder:
        old, new = Path(folder, "old.gsnap"), Path(folder, "new.gsnap")
        old.write_text(capture(model, tokens).code)
        for name, rewritten in REWRITES.items():
            with rewritten():
                new.write_text(capture(model, tokens).code)
            seconds, peak = map(float, in_new_process(__name__, str(old), str(new)).split())
            label = f"Llama 405B, {name} in each layer"
            met.append(row(label, seconds, "<= 5", seconds <= 5, " s"))
            met.append(row(f"{label}, above the imports", peak, "<= 500", peak <= 500, " MB"))
    return all(met)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(*_measure(*sys.argv[1:]))
