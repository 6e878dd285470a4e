PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
BUILT := $(VENV)/voxwin-built
ENVS ?= build
MONAI_ENV := $(ENVS)/env-monai
KERNELS := src/_kernels.pyx $(shell find src/kernels -type f)

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: build demo test lint test-slow fuzz sanitize test-install test-versions test-compilers \
	test-windows test-arm bench

build: $(BUILT)

# Only an environment of another Python version is cleared.
OTHER_VERSIONS = $(filter-out %/python$(PYTHON_VERSION),$(wildcard $(VENV)/lib/python3.*))
$(VENV)/python-$(PYTHON_VERSION):
	$(if $(shell $(PYTHON) -V 2>/dev/null),,$(error $(PYTHON) is missing. Install it with \
		`uv python install $(PYTHON_VERSION)` or from python.org, or pass PYTHON=<its path>))
	$(PYTHON) -m venv $(if $(OTHER_VERSIONS),--clear) $(VENV)
	touch $@

$(VENV)/requirements-installed: ci/requirements.txt $(VENV)/python-$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --requirement $<
	touch $@

$(BUILT): $(VENV)/requirements-installed setup.py pyproject.toml $(KERNELS)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

demo: build
	$(BIN)/python examples/demo

test: lint
	ci/test.sh $(BIN)
	ci/test-versions.sh $(BIN) monai $(ENVS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(BIN):$$PATH cython-lint $(filter-out %.h,$(KERNELS))
	$(BIN)/mypy

test-slow: build
	$(BIN)/pytest -m slow

CASES ?= 100000
fuzz: build
	ci/fuzz.sh $(BIN) $(CASES)

sanitize: build
	ci/sanitize.sh $(BIN)

test-install: build
	ci/test-install.sh $(BIN)

VERSIONS ?= floor newest python3.15
test-versions: build
	for versions in $(VERSIONS); do ci/test-versions.sh $(BIN) $$versions $(ENVS) $(ARGS) || exit; done

test-compilers: build
	ci/test-compilers.sh $(BIN)

test-windows: build
	ci/test-windows.sh $(BIN) $(ENVS) $(ARGS)

test-arm: build
	ci/test-arm.sh $(BIN) $(ENVS) $(ARGS)

# The benchmark networks are MONAI's, so they run beside the PyTorch that it needs.
$(MONAI_ENV)/benchmark-requirements-installed: benchmarks/requirements.txt ci/requirements*.txt $(BUILT)
	ci/create-environment.sh $(BIN) benchmarks $(MONAI_ENV)
	$(MONAI_ENV)/bin/pip install --quiet --no-deps --requirement $<
	touch $@

bench: $(MONAI_ENV)/benchmark-requirements-installed
	$(MONAI_ENV)/bin/python -m benchmarks $(ARGS)
