PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
WORKERS ?= auto
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal

# Without bytecode, every worker and every test that starts a process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint sanitize arm cross wheel gpu

demo: $(VENV)/.core
	$(BIN)/unspool generate --schema examples/person.schema.json \
	  "Extract the name, age, job and city as JSON: Mara Lindqvist, 34, is a chemistry teacher in Lisbon."

check: lint
	$(PYTEST) --offline -m "not slow"

# Two runs, so that a test that lacks its `download` marker fails here too.
test: $(VENV)/.dev
	$(PYTEST) --offline
	$(PYTEST) -m download

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests -name '*.cpp' -o -name '*.h')
	$(BIN)/lint-imports
	$(BIN)/mypy

sanitize: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" bash tests/backends/native/sanitize.sh

arm: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" bash tests/backends/native/arm.sh

cross: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet ziglang
	PATH="$(abspath $(BIN)):$$PATH" .ci/cross

wheel:
	.ci/wheel

gpu: export HF_HUB_OFFLINE = 1
gpu: $(VENV)/.dev
	UNSPOOL_TEST_DEVICE=auto $(PYTEST) --offline tests/backends/torch
	$(BIN)/python -m benchmarks.torch_backend stream batch beams schema --model random --compiled --repeats 5

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Compiling the kernels, which takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Compiling the kernels and installing the tests' packages, which takes a few minutes."
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.core
