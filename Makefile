# Every target does its own set-up. It needs Python 3.11 or newer, with venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint programs test-agents test-real night survival overhead lost-time soak hooks checkpoints batch fuzz simulate pins

demo: $(READY)
	$(BIN)/tideover demo

quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not (programs or agents or real)" --ignore tests/relay --ignore tests/simulation

test: $(READY)
	$(MAKE) --no-print-directory -j2 lint programs
	$(BIN)/pytest -n 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

programs: $(READY)
	$(BIN)/python -m tests.support.services

test-agents: $(READY)
	$(BIN)/pytest -n 2 -m agents

test-real: $(READY)
	$(BIN)/pytest -m real

night survival overhead lost-time soak hooks checkpoints batch: $(READY)
	$(BIN)/python -m benchmarks.$(subst -,_,$@) $(ARGS)

fuzz: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python \
		"atheris==3.0.0; python_version < '3.12'" "atheris==3.1.0; python_version >= '3.12'"
	$(BIN)/python -m tests.fuzz $(ARGS)

simulate: $(READY)
	$(BIN)/python -m tests.simulation $(ARGS)

pins: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-header --no-annotate --upgrade pyproject.toml -o requirements-dev.txt

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==0.13.15
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements-dev.txt -e .
	touch $@
