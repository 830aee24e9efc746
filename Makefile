PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint reference

demo: $(VENV)/installed
	$(BIN)/python experiments/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python docs/make_reference.py

# A torch wheel in pip's local wheelhouse, if there is one, saves a download of several GB.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-index --no-deps torch 2>/dev/null || true
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
