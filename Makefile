PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: build demo test lint docs bench wheel check-wheel check-cpus stress fuzz parity frameworks sagemaker clean

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1" "maturin>=1.14,<2"
	touch $@

$(VENV)/.test $(VENV)/.docs $(VENV)/.bench $(VENV)/.frameworks: $(VENV)/.%: $(VENV)/.base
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

# Warnings are errors, so a broken link fails the build.
docs: $(VENV)/.test $(VENV)/.docs build
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# For example: make bench ARGS="models --banking77 train.jsonl"
bench: $(VENV)/.test $(VENV)/.bench build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks $(ARGS)

# zig links against an old glibc, so that the wheel runs on more than this machine.
wheel: $(VENV)/.base
	$(BIN)/python -m pip install --quiet "maturin[zig]"
	rm -rf dist
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/maturin build --release --locked --strip --out dist \
		--target-dir target/wheel $(if $(filter Linux,$(shell uname)),--zig --compatibility manylinux2014)
	$(BIN)/maturin sdist --out dist

# The pin is the oldest version that the extra allows. `make test` has the newest.
check-wheel: wheel
	$(BIN)/python tests/shipping/check_install.py dist/*.whl scikit-learn==1.7.0

# Needs qemu-user; for aarch64 also a cross linker and that Rust target.
check-cpus: build
	$(BIN)/python tests/shipping/check_cpus.py

stress: $(VENV)/.test build
	$(BIN)/python -m pytest tests/*/stress_*.py

# Needs cargo-fuzz. RUSTC_BOOTSTRAP lets a stable compiler use the address sanitizer.
FUZZ_SECONDS ?= 60
fuzz:
	for target in json models; do \
		mkdir -p fuzz/corpus/$$target && \
		RUSTC_BOOTSTRAP=1 cargo fuzz run $$target fuzz/corpus/$$target tests/samples/v* tests/models/samples/v* -- -dict=fuzz/tokens.dict \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=64 || exit 1; \
	done

clean:
	rm -rf $(VENV) $(VENV)-sagemaker? target build dist python/ferrostep/_core*.so

# Builds the published crates and checks against them, torch and optax, live.
parity: $(VENV)/.test build
	$(BIN)/python -m pip install --quiet jax optax
	$(BIN)/python -m pytest tests/parity/test_*.py tests/parity/live_*.py

frameworks: $(VENV)/.test $(VENV)/.frameworks build
	$(BIN)/python -m pytest tests/frameworks/live_*.py

# The SDK's two versions exclude each other, so each gets an environment on top of the tests' own.
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(VENV)-sagemaker%/.ready: $(VENV)/.test
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(PURELIB))')" > "$$($(@D)/bin/python $(PURELIB))/tests.pth"
	$(@D)/bin/python -m pip install --quiet --group sagemaker$*
	touch $@

sagemaker: build $(VENV)-sagemaker2/.ready $(VENV)-sagemaker3/.ready
	$(VENV)-sagemaker2/bin/python -m pytest tests/jobs/live_toolkit.py tests/jobs/live_estimators.py
	$(VENV)-sagemaker3/bin/python -m pytest tests/jobs/live_model_trainer.py
