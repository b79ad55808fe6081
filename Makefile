PYTHON ?= python3
VENV ?= .venv
RUNS ?= runs
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
XLA := $(abspath $(VENV))/xla
NOTE := $$($(BIN)/python -c 'import json; print(json.loads(input())["note"])' < jobs/data/notes-eval.jsonl)

.PHONY: install quickstart test test-all test-xla lint kuberay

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
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow and not gpu and not xla'

test-all: test
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'slow or gpu'

# torch_xla needs torch 2.9, and conda-forge has that without CUDA's gigabytes.
$(XLA)/.installed: pyproject.toml constraints.txt | $(INSTALLED)
	@command -v micromamba >/dev/null || { echo 'make test-xla needs micromamba on the PATH' >&2; exit 1; }
	[ -x $(XLA)/bin/pip ] || micromamba create --quiet --yes --prefix $(XLA) --channel conda-forge \
	  python=3.11 'pytorch=2.9.*=cpu_generic*' pip
	grep -v '^torch==' constraints.txt > $(XLA)/constraints.txt
	$(XLA)/bin/pip install --quiet --constraint $(XLA)/constraints.txt --editable '.[xla]' pytest pytest-xdist
	touch $@

# pip's wheels would load the system's C++ library first, which may be too old for that torch.
test-xla: $(XLA)/.installed
	LD_PRELOAD=$(XLA)/lib/libstdc++.so.6 RAYTRAIN_FSDP_PYTHON=$(BIN)/python \
	  $(XLA)/bin/pytest -q -n 2 --dist worksteal -m xla tests/training/xla

kuberay: $(INSTALLED)
	$(BIN)/python kuberay/generate.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
