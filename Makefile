PYTHON ?= python3
VENV ?= .venv
RUNS ?= runs
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NOTE := $$($(BIN)/python -c 'import json; print(json.loads(input())["note"])' < jobs/data/notes-eval.jsonl)

.PHONY: install quickstart test test-all lint kuberay

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/raytrain train jobs/quickstart.yaml storage="$(RUNS)"
	@printf '\nHeld-out note:\n%s\n' "$(NOTE)"
	@printf '\nBefore:\n'; $(BIN)/raytrain generate "$(RUNS)/quickstart" --base "$(NOTE)"
	@printf '\nAfter:\n'; $(BIN)/raytrain generate "$(RUNS)/quickstart" "$(NOTE)"

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow and not gpu'

test-all: test
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'slow or gpu'

kuberay: $(INSTALLED)
	$(BIN)/python kuberay/generate.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
