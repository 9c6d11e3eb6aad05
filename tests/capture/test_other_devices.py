"""Code that is written for a GPU, and gated on a CPU."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture, diff, load
from tests.support import Net, floats, parse

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="a machine without a GPU is the case"),
]
FORMAT_2 = Path(__file__).parents[1] / "format2" / "for_a_gpu"


def scaled_step(unscale=True, scale=True, dtype=torch.float32, backoff=None, **settings):
    model = nn.Linear(4, 4).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(**settings)
    if backoff:
        scaler.set_backoff_factor(backoff)

    def step(x):
        with torch.autocast("cuda"):
            loss = model(x).sum()
        (scaler.scale(loss) if scale else loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return capture(step, floats(2, 4).to(dtype))


def under(region):
    def forward(self, x):
        with region():
            return self.layer(x.float())

    return capture(Net(forward, layer=nn.Linear(4, 4)), floats(2, 4))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"unscale": False}, "unscale_"),
        ({"scale": False}, "mul"),
        ({"growth_interval": 10}, "growth_interval"),
        ({"init_scale": 8.0}, "65536"),
        ({"enabled": False}, "scaler.update"),
    ],
)
def test_a_scaler_is_recorded_as_written(edit, cause):
    stored = parse(scaled_step().code)
    assert not diff(stored, scaled_step())
    found = diff(stored, scaled_step(**edit))
    assert found.failed and cause in str(found)


def test_an_autocast_is_recorded_as_written():
    regions = {
        "": nullcontext,
        "cuda autocast: float16": lambda: torch.autocast("cuda"),
        "cuda autocast: bfloat16": lambda: torch.cuda.amp.autocast(dtype=torch.bfloat16),
        "cuda autocast: off": lambda: torch.autocast("cuda", enabled=False),
    }
    for text, region in regions.items():
        graph = under(region)
        assert text in graph.code and ("autocast:" in graph.code) == bool(text)
        assert not diff(parse(graph.code), graph)


def test_an_autocast_may_be_turned_off_for_whatever_device_the_input_is_on():
    def product(device):
        def body(x):
            with torch.autocast(device or x.device.type, enabled=False):
                return x @ x

        return parse(capture(body, floats(4, 4)).code)

    assert not diff(product("cuda"), product(None))
    assert "another device's autocast" in str(diff(product("cuda"), product("cpu")))


def test_compilers_still_take_an_autocast():
    def product(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return x @ x

    x = floats(4, 4)
    compiled = torch.compile(product, backend="eager", fullgraph=True)
    exported = torch.export.export(Net(lambda _, x: product(x)), (x,)).module()
    assert compiled(x).dtype is exported(x).dtype is torch.bfloat16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_file_of_format_2_did_not_record_them(dtype):
    stored = load(FORMAT_2 / f"scaled_{dtype}.gsnap")
    live = scaled_step(dtype=getattr(torch, dtype))
    for new in (live, parse(live.code)):
        assert not diff(stored, new, strict=True), str(diff(stored, new, strict=True))


@pytest.mark.slow
def test_a_scalers_setter_counts_as_its_constructor_does():
    assert "backoff_factor" in str(diff(scaled_step(), scaled_step(backoff=0.25)))
    assert not diff(scaled_step(backoff_factor=0.25), scaled_step(backoff=0.25)).failed


def test_a_scaler_from_before_our_import_is_a_gap():
    script = """
import torch
scaler, model = torch.amp.GradScaler(), torch.nn.Linear(2, 2)
from pytest_graphsnap import capture
print(capture(lambda x: scaler.scale(model(x).sum()).backward(), torch.ones(2)).code)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "import pytest_graphsnap first" in done.stdout, done.stderr
