# Each target sets up what it needs in $(VENV). Only `platforms` needs system packages.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = @echo "Installing into $(VENV), which takes a few minutes the first time." && \
	$(BIN)/pip install --quiet --disable-pip-version-check -e

# `make run` installs the backends that can work on this machine: torch only beside an NVIDIA GPU.
RUN_EXTRAS = examples,opencl,sycl,webgpu$(if $(HAS_CUDA),$(COMMA)cuda)
HAS_CUDA = $(shell nvidia-smi -L 2>/dev/null | grep ^GPU)
COMMA = ,

.PHONY: run test conformance matrix baseline platforms lint docs clean

run: $(VENV)/.run  # make run ARGS="photo.jpg --device opencl"
	$(BIN)/python examples/seamless.py $(ARGS)

test: $(VENV)/.dev  # make test ARGS="-k opencl"
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
conformance: $(VENV)/.run  # make conformance CASES=FILE ARGS="--device opencl --shard 1/4"
	$(if $(CASES),,$(error name a file of cases: make conformance CASES=FILE))
	@$(BIN)/ggmlops check --cases "$(CASES)" --large --jobs $(JOBS) $(ARGS)

# `make matrix` checks each local device into $(RESULTS), and holds the results to the baseline.
DEVICES ?= $(shell $(BIN)/ggmlops devices --format csv | awk -F, 'NR > 1 && $$2 != "unavailable" {print $$1}')
RESULTS ?= build/matrix
BASELINE = .ci/baseline.json
UPSTREAM ?= $(wildcard $(foreach name,Metal Vulkan CANN OpenCL SYCL,$(GGML_SOURCE)/docs/ops/$(name).csv))
matrix: $(VENV)/.run  # make matrix DEVICES="cpu-numba opencl" ARGS="--op PAD"
	mkdir -p $(RESULTS) && rm -f $(RESULTS)/*.json
	@for device in $(DEVICES); do \
		$(BIN)/ggmlops check -d $$device -j $(JOBS) --no-shrink --out $(RESULTS)/$$(echo $$device | tr : -).json $(ARGS) | tail -n 1; \
		test -s $(RESULTS)/$$(echo $$device | tr : -).json || exit 2; \
	done
	$(BIN)/ggmlops matrix $(RESULTS)/*.json $(UPSTREAM) --format html > $(RESULTS)/matrix.html || test $$? = 1
	$(BIN)/ggmlops matrix $(RESULTS)/*.json --baseline $(BASELINE) --partial

baseline: $(VENV)/.run  # accepts the results of the last `make matrix`
	$(BIN)/ggmlops matrix $(RESULTS)/*.json $(if $(wildcard $(BASELINE)),--baseline $(BASELINE) --partial) \
		--save-baseline $(BASELINE) > /dev/null || test $$? = 1

PLATFORMS ?= wheels oclgrind naga windows arm
platforms: $(VENV)/.dev  # make platforms PLATFORMS=arm ARGS="--op MUL_MAT"; see docs/platforms.md
	for platform in $(PLATFORMS); do .ci/platforms $$platform $(ARGS) || exit; done

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.:backends $(BIN)/lint-imports --no-cache --no-logo

docs: $(VENV)/.run  # writes docs/ops.md, docs/support.md and tests/public_surface.txt
	$(BIN)/python tests/op_pages.py
	$(BIN)/python tests/public_surface.py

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
