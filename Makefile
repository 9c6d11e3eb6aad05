PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet -c constraints.txt

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint bench lab fuzz matrix

demo: $(VENV)/.base
	$(BIN)/python example_project/demo.py

quick: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not slow'

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal
	cd example_project && $(abspath $(BIN))/python -m pytest -q \
		--graphsnap-cov=models --graphsnap-cov-fail-under=100

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(INSTALL) torchlens
	$(BIN)/python -m benchmarks

# Installs three transformers releases.
lab: $(VENV)/.dev
	$(BIN)/python -m tests.lab.upgrades
	$(BIN)/python -m tests.lab.mutants

fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	$(BIN)/python -m tests.text.fuzz -max_total_time=300

# Several gigabytes for each torch release, so it is no part of `make test`.
matrix: $(VENV)/.dev
	$(BIN)/python -m tests.matrix.run

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e . numpy
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) -e '.[dev]'
	touch $@
