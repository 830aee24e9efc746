PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_VENV ?= .venv-demo
DEMO_NEEDS := torch numba matplotlib safetensors gymnasium lazy-loader psutil filelock rich

.PHONY: demo test lint reference gpu

demo: $(DEMO_VENV)/installed
	PYTHONPATH=. $(DEMO_VENV)/bin/python experiments/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python docs/make_reference.py

# It installs nothing: a GPU machine has its own torch, and may have no network. Choose with PYTHON=.
gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) experiments/gpu_report.py

# The demo runs on the CPU, and on Linux PyPI's torch brings several GB of CUDA libraries.
$(DEMO_VENV)/installed:
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install -q --no-index --no-deps torch 2>/dev/null \
		|| $(DEMO_VENV)/bin/pip install -q --no-deps torch --index-url https://download.pytorch.org/whl/cpu
	$(DEMO_VENV)/bin/pip install -q $(DEMO_NEEDS)
	touch $@

# A torch wheel in pip's local wheelhouse, if there is one, saves a download of several GB.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-index --no-deps torch 2>/dev/null || true
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
