PYTHON ?= python3
VENV ?= .venv
RUNS ?= runs
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
XLA := $(abspath $(VENV))/xla
OLDEST := $(abspath $(VENV))/oldest
HARNESS := $(abspath $(VENV))/harness
WHEELS ?= .wheels
HOST_PYTHON_VERSION ?= 3.12
RESULTS ?= gpu-results.json
REPORTS ?= build/test-reports
PARALLEL := -q -n 2 --dist worksteal --durations 20
# pip's wheels would load the system's C++ library first, which may be too old for that environment's torch.
XLA_PYTEST := LD_PRELOAD=$(XLA)/lib/libstdc++.so.6 RAYTRAIN_FSDP_PYTHON=$(BIN)/python \
  $(XLA)/bin/pytest $(PARALLEL) tests/backends/xla
NOTE := $$($(BIN)/python -c 'import json; print(json.loads(input())["note"])' < jobs/data/notes-eval.jsonl)

.PHONY: install quickstart test test-all test-release environments test-xla test-oldest gpu-wheels gpu-proof lint kuberay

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
	$(BIN)/pytest $(PARALLEL) -m 'not slow and not release and not gpu and not xla'

# One session, so that the rank pools and the tiny models are made once. The GPU tests run in their CPU mode.
test-all: $(INSTALLED)
	RAYTRAIN_GPU_TESTS_ON=cpu $(BIN)/pytest $(PARALLEL) -m 'not release and not xla' --junitxml $(REPORTS)/all.xml

# All that CI leaves out.
test-release: $(INSTALLED) $(XLA)/.installed $(HARNESS)/.installed
	RAYTRAIN_HARNESS=$(HARNESS) RAYTRAIN_GPU_TESTS_ON=cpu $(BIN)/pytest $(PARALLEL) -m 'release and not xla' --junitxml $(REPORTS)/release.xml
	$(XLA_PYTEST) -m 'xla and release' --junitxml $(REPORTS)/release-xla.xml

# The harness extra stays out of the main environment, where transformers would import its scikit-learn at every start.
$(HARNESS)/.installed: pyproject.toml constraints.txt | $(INSTALLED)
	rm -rf $(HARNESS)
	$(BIN)/pip install --quiet --constraint constraints.txt --target $(HARNESS) lm-eval==0.4.13
	touch $@

environments: $(OLDEST)/.installed

# torch_xla needs torch 2.9, and conda-forge has that without CUDA's gigabytes.
$(XLA)/.installed: pyproject.toml constraints.txt | $(INSTALLED)
	@command -v micromamba >/dev/null || { echo 'make test-xla needs micromamba on the PATH' >&2; exit 1; }
	[ -x $(XLA)/bin/pip ] || micromamba create --quiet --yes --prefix $(XLA) --channel conda-forge \
	  python=3.11 'pytorch=2.9.*=cpu_generic*' pip
	grep -v '^torch==' constraints.txt > $(XLA)/constraints.txt
	$(XLA)/bin/pip install --quiet --constraint $(XLA)/constraints.txt --editable '.[images,xla]' pytest pytest-xdist
	touch $@

test-xla: $(XLA)/.installed
	$(XLA_PYTEST) -m 'xla and not release' --junitxml $(REPORTS)/xla.xml

# The lowest releases that pyproject.toml allows, laid over that environment's torch 2.9.
$(OLDEST)/.installed: pyproject.toml | $(XLA)/.installed
	rm -rf $(OLDEST)
	$(XLA)/bin/pip install --quiet --no-deps --target $(OLDEST) \
	  transformers==5.17.0 huggingface_hub==1.33.0 accelerate==1.15.0 peft==0.21.0 httpx==0.29.0 httpcore==1.0.9
	touch $@

# The newer hub client's pytest plugin is still registered there, but hidden.
test-oldest: $(OLDEST)/.installed
	LD_PRELOAD=$(XLA)/lib/libstdc++.so.6 PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  $(XLA)/bin/pytest -q -m parity tests/tools/check tests/parallel tests/backends/fsdp/test_cuda_branch.py \
	  tests/model/quantization/test_qlora.py

# With a network: the wheels that a GPU host lacks, for its Python.
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(HOST_PYTHON_VERSION) \
	  --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
	  --dest $(WHEELS) --requirement benchmarks/gpu-host-wheels.txt

# On that host, with its own Python and no network. PARTS names some of the parts, and SMALL=1 rehearses on a CPU.
gpu-proof:
	@ls $(WHEELS)/*.whl >/dev/null 2>&1 || { echo 'Run make gpu-wheels where there is a network, and bring $(WHEELS) along.' >&2; exit 1; }
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/gpu-host $(WHEELS)/*.whl
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/gpu-host" \
	  $(PYTHON) benchmarks/gpu_host.py $(PARTS) --results "$(RESULTS)" $(if $(SMALL),--small)

kuberay: $(INSTALLED)
	$(BIN)/python kuberay/generate.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
