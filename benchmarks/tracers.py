"""Capture to canonical text, beside other tracers and the plain forward."""

import contextlib
import io
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

from pytest_graphsnap import capture, weightless
from tests.corpus import zoo

from .timing import paired, row


def _export(model: torch.nn.Module, kwargs: dict[str, Any]) -> str:
    return str(torch.export.export(model, (), kwargs).graph_module)


def _make_fx(model: torch.nn.Module, kwargs: dict[str, Any]) -> str:
    return str(make_fx(lambda given: model(**given)[0])(kwargs).code)


def _torchlens(model: torch.nn.Module, kwargs: dict[str, Any]) -> str:
    import torchlens

    trace = getattr(torchlens, "trace", None) or torchlens.log_forward_pass
    return str(trace(model, [], kwargs))


def _forward(model: torch.nn.Module, kwargs: dict[str, Any]) -> object:
    return model(**kwargs)


def _ours(model: torch.nn.Module, kwargs: dict[str, Any]) -> str:
    return capture(model, kwargs).code


def _compared(label: str, tracer: Callable[..., object]) -> float:
    names, pairs = zoo.names()[::3], []
    for name in names:
        model, _, kwargs = zoo.build(name)
        model.config.use_cache = False
        ours = partial(_ours, model, kwargs)
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            pairs.append(paired(partial(tracer, model, kwargs), ours, rounds=3, runs=2))
    theirs, mine, ratio = map(statistics.median, zip(*pairs))
    print(
        f"  {label:<14}{len(pairs):>3} of {len(names)} models {1000 * theirs:>5.0f} ms, "
        f"graphsnap {1000 * mine:>3.0f} ms {ratio:>7.2f}x"
    )
    return ratio


def run() -> bool:
    print("zoo, every third model, medians:")
    _compared("plain forward", _forward)
    typical = _compared("torch.export", _export)
    _compared("make_fx", _make_fx)

    tokens = torch.zeros(1, 128, dtype=torch.long)
    with torch.device("meta"):
        on_meta = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    with weightless():
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    export = partial(_export, on_meta, {"input_ids": tokens.to("meta")})
    giant = paired(export, lambda: capture(model, tokens).code, rounds=5)
    lines = len(capture(model, tokens).code.splitlines())

    _compared("torchlens", _torchlens)  # Last, since it patches torch.
    print(f"Llama 405B: graphsnap {giant.second:.2f} s, torch.export {giant.first:.1f} s")
    return all(
        [
            row("faster than torch.export, zoo median", typical, ">= 15", typical >= 15),
            row("faster than torch.export, Llama 405B", giant.ratio, ">= 30", giant.ratio >= 30),
            row("length of the Llama 405B file", lines, "<= 200", lines <= 200, " ln"),
        ]
    )
