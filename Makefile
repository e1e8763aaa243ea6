# Each target sets up what it needs in $(VENV). None needs root or a system package.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = @echo "Installing into $(VENV), which takes a few minutes the first time." && \
	$(BIN)/pip install --quiet --disable-pip-version-check -e

# `make run` installs the backends that can work on this machine: torch only beside an NVIDIA GPU.
RUN_EXTRAS = examples,opencl$(if $(HAS_SYCL),$(COMMA)sycl)$(if $(HAS_CUDA),$(COMMA)cuda)
HAS_SYCL = $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
HAS_CUDA = $(shell nvidia-smi -L 2>/dev/null | grep ^GPU)
COMMA = ,

.PHONY: run test conformance lint docs clean

run: $(VENV)/.run  # make run ARGS="photo.jpg --device opencl"
	$(BIN)/python examples/seamless.py $(ARGS)

test: $(VENV)/.dev  # make test ARGS="-k opencl"
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
conformance: $(VENV)/.run  # make conformance CASES=FILE ARGS="--device opencl --shard 1/4"
	$(if $(CASES),,$(error name a file of cases: make conformance CASES=FILE))
	@$(BIN)/ggmlops check --cases "$(CASES)" --large --jobs $(JOBS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.run  # writes docs/ops.md and docs/support.md
	$(BIN)/python tests/op_pages.py

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$(RUN_EXTRAS)]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.run

-include ggml.mk
