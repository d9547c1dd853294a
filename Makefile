# Each target sets up what it needs in .venv. ARGS go to pytest or to the benchmark.
PYTHON ?= python3
BIN := .venv/bin
BENCHMARK ?= models

.PHONY: demo test lint bench

demo: .venv/installed-demo
	$(BIN)/python -m examples.classify

test: .venv/installed-dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.$(BENCHMARK) $(ARGS)

.venv/installed-demo .venv/installed-dev: .venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
