"""What `cost=True` adds to a capture, and how often another seed fails `init=True`."""

import itertools
import statistics

import torch
import transformers

from pytest_graphsnap import capture, weightless
from pytest_graphsnap.capture.measure.initial_values import starts_of
from pytest_graphsnap.capture.model.holdings import Holdings
from pytest_graphsnap.diff.detect.init_diff import differences
from pytest_graphsnap.graph.measures import Measures
from pytest_graphsnap.graph.starts import FALSE_ALARMS
from pytest_graphsnap.text import measure_tables
from pytest_graphsnap.text.read_budget import ReadBudget
from tests.corpus import zoo

from .timing import interleaved, row

_SEEDS = 60
_FAMILIES = ("llama", "gpt2", "bert", "t5", "mamba", "vit", "mixtral")


def _cost_ratio(model: torch.nn.Module, inputs: object, runs: int) -> float:
    measured, plain = interleaved(
        [lambda: capture(model, inputs, cost=True).code, lambda: capture(model, inputs).code], runs
    )
    return measured / plain


def _false_alarms(family: str) -> tuple[int, int]:
    """Hold each seed's model against what each other seed stored."""
    config, live, stored = zoo.small_config(family), [], []
    for seed in range(_SEEDS):
        torch.manual_seed(seed)
        live.append(starts_of(Holdings(transformers.AutoModel.from_config(config))))
        tables = measure_tables.tables(Measures(live[-1]))
        rows = {name: [(None, *one) for one in table] for name, table in tables}
        stored.append(measure_tables.parse_measures(rows, ReadBudget()).init)
    same = {path: path for path in live[0]}
    pairs = list(itertools.combinations(range(_SEEDS), 2))
    return sum(any(differences(stored[a], live[b], same)) for a, b in pairs), len(pairs)


def run() -> bool:
    ratios = []
    for name in zoo.names()[::3]:
        model, _, inputs = zoo.build(name)
        ratios.append(_cost_ratio(model, inputs, 5))
    with weightless():
        giant = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    figures = {
        "the zoo's median": statistics.median(ratios),
        "Llama 405B": _cost_ratio(giant, torch.zeros(1, 128, dtype=torch.long), 3),
    }
    met = [
        row(f"cost=True over a plain capture, {k}", v, "<= 1.3", v <= 1.3)
        for k, v in figures.items()
    ]
    alarms, pairs = map(sum, zip(*map(_false_alarms, _FAMILIES)))
    label, most = f"init=True, false alarms in {pairs:,} pairs of seeds", FALSE_ALARMS * pairs
    return all([*met, row(label, alarms, f"<= {most:.1f}", alarms <= most, "")])
