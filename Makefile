PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint sanitize arm

demo: $(VENV)/.core
	$(BIN)/unspool generate --schema examples/person.schema.json --max-tokens 60 \
	  "Extract the name, age, job and city as JSON: Mara Lindqvist, 34, teaches chemistry in Lisbon."

test: $(VENV)/.dev
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests -name '*.cpp' -o -name '*.h')
	$(BIN)/lint-imports
	$(BIN)/mypy

sanitize: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" bash tests/native/sanitize.sh

arm: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" bash tests/native/arm.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.core
