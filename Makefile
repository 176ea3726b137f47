PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: build demo test lint bench clean

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1" "maturin>=1.14,<2"
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

build: $(VENV)/.base
	env -u CONDA_PREFIX VIRTUAL_ENV="$(abspath $(VENV))" $(BIN)/maturin develop --release --locked

demo: build
	mkdir -p build
	$(BIN)/ferrostep train tokenizer examples/digits.jsonl --embed-dim 16 --progress --out build/digits.safetensors

test: $(VENV)/.test build
	cargo test --release --locked -p ferrostep-core
	$(BIN)/python -m pytest

lint: $(VENV)/.test build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest ferrostep._core --mypy-config-file pyproject.toml
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings

# For example: make bench ARGS="models --banking77 train.jsonl"
bench: $(VENV)/.test $(VENV)/.bench build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) target build dist python/ferrostep/_core*.so

# Builds the published crates and checks against them, torch and optax, live.
.PHONY: parity
parity: $(VENV)/.test build
	$(BIN)/python -m pip install --quiet jax optax
	$(BIN)/python -m pytest tests/parity/test_*.py tests/parity/live_*.py
