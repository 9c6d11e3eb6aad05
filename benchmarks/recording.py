"""A training run of half a minute, under `graphsnap record` and without it."""

import sys
import tempfile
from pathlib import Path

from .timing import command_seconds, row

SCRIPT = """
import sys, torch, transformers

torch.set_num_threads(1)
sizes = dict(vocab_size=1024, hidden_size=128, intermediate_size=256)
config = transformers.LlamaConfig(num_hidden_layers=4, num_attention_heads=4, **sizes)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 100, 10_000)
for step in range(int(sys.argv[1])):
    ids = torch.randint(1024, (4, 64))
    model(ids, labels=ids, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
"""
SECONDS, FEW, MORE = 30, 10, 110


def run() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)

        def seconds(steps: int, *wrapper: str) -> float:
            return command_seconds([*wrapper, sys.executable, "train.py", str(steps)], Path(folder))

        short = min(seconds(FEW), seconds(FEW))
        steps = FEW + round((SECONDS - short) * (MORE - FEW) / (seconds(MORE) - short))
        record = (str(Path(sys.executable).with_name("graphsnap")), "record", "-o", "graphs", "--")
        turns = [(seconds(steps), seconds(steps, *record)) for _ in range(3)]
        assert Path(folder, "graphs/train/llamaforcausallm.step.gsnap").exists()
    plain, recorded = map(min, zip(*turns))
    label = f"{steps:,} training steps ({plain:.0f} s) under record, over without"
    return row(label, recorded / plain, "<= 1.1", recorded <= 1.1 * plain)
