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

from .timing import cpu_seconds, row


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


def _each_model(tracer: Callable[..., object]) -> dict[str, float]:
    seconds = {}
    for name in zoo.names()[::3]:
        model, _, kwargs = zoo.build(name)
        model.config.use_cache = False
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            seconds[name] = cpu_seconds(partial(tracer, model, kwargs), runs=2)
    return seconds


def _compared(label: str, theirs: dict[str, float], ours: dict[str, float]) -> float:
    ratio = statistics.median(theirs[name] / ours[name] for name in theirs) if theirs else 0.0
    took = f"{1000 * statistics.median(theirs.values()):.0f} ms" if theirs else "-"
    print(f"  {label:<14}{len(theirs):>3} of {len(ours)} models {took:>9} {ratio:>7.2f}x ours")
    return ratio


def run() -> bool:
    ours = _each_model(_ours)
    print("zoo, every third model, medians:")
    _compared("graphsnap", ours, ours)
    _compared("plain forward", _each_model(_forward), ours)
    typical = _compared("torch.export", _each_model(_export), ours)
    _compared("make_fx", _each_model(_make_fx), ours)

    tokens = torch.zeros(1, 128, dtype=torch.long)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    theirs = cpu_seconds(partial(_export, model, {"input_ids": tokens.to("meta")}), runs=1)
    with weightless():
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    giant = cpu_seconds(lambda: capture(model, tokens).code, runs=2)
    lines = len(capture(model, tokens).code.splitlines())

    _compared("torchlens", _each_model(_torchlens), ours)  # Last, since it patches torch.
    print(f"Llama 405B: graphsnap {giant:.2f} s, torch.export {theirs:.1f} s")
    return all(
        [
            row("faster than torch.export, zoo median", typical, ">= 15", typical >= 15),
            row(
                "faster than torch.export, Llama 405B",
                theirs / giant,
                ">= 30",
                theirs >= 30 * giant,
            ),
            row("length of the Llama 405B file", lines, "<= 200", lines <= 200, " ln"),
        ]
    )
