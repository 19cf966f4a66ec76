PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Programs that some tests need. PostgreSQL runs as an unprivileged user, who must be able to read this directory.
TOOLS ?= $(or $(TMPDIR),/tmp)/embedfit-tools-$(shell id -u)
# Without cached bytecode, each command that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(TOOLS)/postgres/bin:$(PATH)
ifneq ($(wildcard $(TOOLS)/node_modules),)
export NODE_PATH := $(TOOLS)/node_modules
endif

.PHONY: demo test test-slow test-device lint env tools

demo: $(READY)
	$(BIN)/embedfit demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-device: $(READY)
	$(BIN)/pytest -rs tests/integration/test_device.py tests/encoding/torch/test_fast_paths.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env: $(READY)

tools:
	test -d $(TOOLS)/postgres || micromamba create -q -y -p $(TOOLS)/postgres -c conda-forge postgresql pgvector
	test -d $(TOOLS)/node_modules || npm install --silent --no-save --ignore-scripts --prefix $(TOOLS) @huggingface/transformers

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	DS_BUILD_OPS=0 $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python -c constraints.txt -e ".[dev]"
	touch $@
