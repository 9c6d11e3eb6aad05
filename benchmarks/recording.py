"""A training run of half a minute under `record` and `compare`, and `log` on 20 commits."""

import subprocess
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
with open(sys.argv[2], "a") as runs:
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=runs)
"""
SECONDS, FEW, MORE, ROUNDS = 30, 20, 120, 3
GRAPHSNAP = str(Path(sys.executable).with_name("graphsnap"))
RECORD = GRAPHSNAP, "record", "-o", "../graphs", "--"
COMPARE = GRAPHSNAP, "compare", "--base", "HEAD", "--"


def commit(project: Path, name: str, text: str) -> None:
    (project / name).write_text(text)
    git = "git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"
    for words in ["init", "-q"], ["add", "-A"], ["commit", "-qm", name]:
        subprocess.run([*git, *words], cwd=project, check=True)


def run() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        project, runs = Path(folder, "project"), Path(folder, "runs")
        project.mkdir()
        commit(project, "train.py", SCRIPT)

        def seconds(steps: int, *wrapper: str) -> float:
            runs.write_text("")
            words = [*wrapper, sys.executable, "train.py", str(steps), str(runs)]
            return command_seconds(words, project)

        def peaks() -> list[int]:
            """Return the peak memory of each run that the last command made."""
            return [int(line) for line in runs.read_text().split()]

        short = min(seconds(FEW), seconds(FEW))
        steps = FEW + round((SECONDS - short) * (MORE - FEW) / (seconds(MORE) - short))
        turns = [[seconds(steps, *way) for way in ((), RECORD, COMPARE)] for _ in range(ROUNDS)]
        long = min(peaks())
        assert Path(folder, "graphs/train/llamaforcausallm.step.gsnap").exists()
        seconds(FEW, *COMPARE)
        growth = long / min(peaks())
        for number in range(1, 21):
            name = "README.md" if number % 10 else "train.py"
            commit(project, name, f"{SCRIPT}# {number}\n")
        seconds(1, GRAPHSNAP, "log", "HEAD~20..", "--")
        made = len(peaks())
    plain, recorded, compared = map(min, zip(*turns))
    ratios = {"record": recorded / plain, "compare, for each of its two runs": compared / plain / 2}
    print(f"{steps:,} training steps take {plain:.0f} s")
    met = [row(f"under {way}", ratio, "<= 1.1", ratio <= 1.1) for way, ratio in ratios.items()]
    met += [
        row(
            f"peak memory under compare, over that of {FEW} steps",
            growth,
            "<= 1.05",
            growth <= 1.05,
        )
    ]
    met += [row("runs of log on 20 commits, 2 of which touch the script", made, "3", made == 3, "")]
    return all(met)
