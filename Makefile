PYTHON ?= python3
BIN := .venv/bin
PACKAGES := configs ingest features calibrate maps flows

# Tests start many interpreters, which would otherwise each compile every module that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast lint benchmark-setup

demo: .venv/product
	$(BIN)/smokecal demo

# One worker more than a two-core machine has cores, because some tests wait. tests/conftest.py orders the modules.
test: .venv/test
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test-fast: .venv/test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not browser"

lint: .venv/test build/namespace
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark-setup: .venv/benchmarks

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/product: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable .
	touch $@

# Benchmarks run outside make, and must not time the compiling of libraries.
.venv/benchmarks: BYTECODE := --compile-bytecode
.venv/test .venv/benchmarks: .venv/%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet $(BYTECODE) --python .venv --editable '.[$*]'
	touch $@

build/namespace:
	mkdir -p $@/smokecal
	for package in $(PACKAGES); do ln -s ../../../$$package $@/smokecal/$$package; done
