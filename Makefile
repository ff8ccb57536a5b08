PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-models benchmark

demo: $(VENV)/.installed
	$(BIN)/flax-embed demo

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Compares every supported pretrained model with transformers. Downloads about 5 GB.
test-models: $(VENV)/.installed-dev
	$(BIN)/pytest -m large

benchmark: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python scripts/benchmark.py $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
