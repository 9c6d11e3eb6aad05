"""Time and memory beside a plain forward with real weights, and memory without weights."""

import sys
from functools import partial

import torch
import transformers

from pytest_graphsnap import capture, weightless
from tests.corpus import zoo

from .timing import in_new_process, paired, peak_megabytes, row


def _gpt2() -> tuple[torch.nn.Module, torch.Tensor]:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    return model, torch.randint(50_000, (4, 256))


def _measure(what: str, grad: str = "on") -> float:
    build = transformers.LlamaForCausalLM
    if what == "weightless":
        imports = peak_megabytes()
        with weightless():
            giant = build(zoo.llama_405b_config()).eval()
        assert capture(giant, torch.zeros(1, 128, dtype=torch.long)).code
        return peak_megabytes() - imports
    model, tokens = _gpt2()
    with torch.set_grad_enabled(grad == "on"):
        assert (capture(model, tokens).code if what == "capture" else model(tokens)) is not None
    return peak_megabytes()


def run() -> bool:
    peaks = {
        (what, grad): float(in_new_process(__name__, what, grad))
        for what in ("capture", "forward")
        for grad in ("on", "off")
    }
    extra = float(in_new_process(__name__, "weightless"))
    met = [row("weightless Llama 405B, above the imports", extra, "<= 200", extra <= 200, " MB")]
    model, tokens = _gpt2()
    for grad in ("on", "off"):
        with torch.set_grad_enabled(grad == "on"):
            time = paired(lambda: capture(model, tokens).code, partial(model, tokens), 5).ratio
        memory = peaks["capture", grad] / peaks["forward", grad]
        label = f"GPT-2 small, 4 x 256, gradients {grad}"
        met.append(row(f"{label}: time over a forward", time, "<= 1.2", time <= 1.2))
        met.append(row(f"{label}: peak memory over a forward", memory, "<= 1.2", memory <= 1.2))
    return all(met)


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
