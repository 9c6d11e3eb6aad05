"""Runs the example's gate, then scales the attention twice in a copy and runs it again."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BEFORE = "F.scaled_dot_product_attention(q, k, v,"
AFTER = "F.scaled_dot_product_attention(q * self.scale, k, v,"


def run_tests(project: Path, *arguments: str) -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-rN", *arguments]
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=project, env=env, check=False).returncode


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(shutil.copytree(Path(__file__).parent, Path(folder, "example_project")))
        print("The example as it is committed:", flush=True)
        if run_tests(project):
            return 1
        source = project / "models.py"
        source.write_text(source.read_text().replace(BEFORE, AFTER))
        print(f"\nAfter an edit that scales the attention twice:\n  {AFTER} ...", flush=True)
        caught = run_tests(project, "-k", "agrees or language_model") == 1
    print("\nThe gate caught it." if caught else "\nThe gate missed it.")
    return 0 if caught else 1


if __name__ == "__main__":
    sys.exit(main())
