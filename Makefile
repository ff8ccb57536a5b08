PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_PYTHON ?= python3.12
GPU_VENV ?= .venv-cuda

.PHONY: demo test test-models benchmark compile-for-gpu

demo: $(VENV)/.installed
	$(BIN)/flax-embed demo

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Compares every supported pretrained model with transformers. Downloads about 5 GB.
test-models: $(VENV)/.installed-dev
	$(BIN)/pytest -m large

benchmark: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python scripts/benchmark.py $(ARGS)

# Compiles train's step for H100s without one. Its environment takes about 4 GB.
compile-for-gpu: ARGS ?= --size base --hlo $(GPU_VENV)/step.hlo
compile-for-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python scripts/compile_for_gpu.py $(ARGS)

$(GPU_VENV)/.installed: pyproject.toml
	PYENV_VERSION=3.12 $(GPU_PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet 'jax[cuda13]==0.11.2' --editable .
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
