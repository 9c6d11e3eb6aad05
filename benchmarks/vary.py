"""What `vary=True` costs: lines against a plain snapshot, and time against one torch.export."""

import contextlib
import io
import statistics

import torch
import transformers
from torch import nn

from pytest_graphsnap import capture, weightless
from tests.corpus import zoo

from .timing import cpu_seconds, in_new_process, peak_megabytes, row


def _ratios(name: str) -> tuple[float, float | None]:
    model, _, inputs = zoo.build(name)
    model.config.use_cache = False
    plain, texts = capture(model, inputs), []
    ours = cpu_seconds(lambda: texts.append(capture(model, inputs, vary=True).code), 1)
    lines = texts[0].count("\n") / plain.code.count("\n")
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return lines, ours / cpu_seconds(lambda: torch.export.export(model, (), inputs), 1)
    except Exception:
        return lines, None


def _giant_ratio() -> float:
    with weightless():
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    tokens = torch.zeros(1, 128, dtype=torch.long)
    plain = cpu_seconds(lambda: capture(model, tokens).code, 2)
    return cpu_seconds(lambda: capture(model, tokens, vary=True).code, 1) / plain


class _Long(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        length = x.size(1)
        mixed = torch.ones(length, length).tril() @ super().forward(x)
        return mixed * (2 if length > 10**6 else 3)


def _megabytes() -> float:
    model, x = _Long(64, 64), torch.randn(2, 16, 64)
    capture(model, x)
    before = peak_megabytes()
    assert '"above length 1,000,000": {' in capture(model, x, vary=True).code
    return peak_megabytes() - before


def run() -> bool:
    names = zoo.names()[::3]
    _ratios(names[1])  # Both import much on first use.
    lengths, times = zip(*map(_ratios, names))
    lines, time = statistics.median(lengths), statistics.median(filter(None, times))
    giant = _giant_ratio()
    memory = float(in_new_process(__name__))
    return all(
        [
            row("vary=True over a plain snapshot's lines, median", lines, "<= 2", lines <= 2),
            row("vary=True over one torch.export's time, median", time, "<= 0.5", time <= 0.5),
            row("vary=True over a plain capture, Llama 405B", giant, "<= 10", giant <= 10),
            row("vary=True, memory past length 1,000,000", memory, "<= 500", memory <= 500, "MB"),
        ]
    )


if __name__ == "__main__":
    print(_megabytes())
