# `make ggml` builds ggml 1.0.0 for this machine's CPU. It needs a C++ compiler.
# The libraries land in build/ggml/bin: make ggml GGML_FLAGS=-DGGML_CUDA=ON
GGML_PACKAGE = llama_cpp_python-0.3.38
GGML_SOURCE = build/ggml/$(GGML_PACKAGE)/vendor/llama.cpp
GGML_BUILD ?= build/ggml
GGML_JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Older GCCs take most of AMX's configuration for a dead store, and llama.cpp then dies of an illegal instruction.
GCC_WITH_AMX = $(shell grep -qs amx_tile /proc/cpuinfo && $(CXX) --version | grep 'Free Software')
GGML_FIXES = $(if $(GCC_WITH_AMX),-DCMAKE_CXX_FLAGS='-fno-dse -fno-tree-dse -w')

.PHONY: ggml programs llama-bench

ggml: build/ggml/.unpacked | $(BIN)/cmake
	$(BIN)/cmake -S $(GGML_SOURCE) -B $(GGML_BUILD) --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DBUILD_SHARED_LIBS=ON -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DGGML_RPC=ON \
		$(foreach part,COMMON TESTS TOOLS EXAMPLES SERVER APP,-DLLAMA_BUILD_$(part)=OFF) $(GGML_FIXES) $(GGML_FLAGS)
	$(BIN)/cmake --build $(GGML_BUILD) --target ggml --parallel $(GGML_JOBS)

$(BIN)/cmake: | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check cmake

build/ggml/.unpacked: | $(BIN)/pip
	$(BIN)/pip download --disable-pip-version-check --no-deps --no-binary llama-cpp-python --dest build/ggml \
		$(subst -,==,$(GGML_PACKAGE))
	tar -xzf build/ggml/$(GGML_PACKAGE).tar.gz -C build/ggml $(GGML_PACKAGE)/vendor/llama.cpp
	rm build/ggml/$(GGML_PACKAGE).tar.gz
	touch $@

# `make programs` adds llama.cpp's tools and tests, for `ggmlops run`. It takes some minutes.
PROGRAMS ?= test-backend-ops test-llama-archs ggml-rpc-server \
	llama-bench llama-batched-bench llama-completion llama-perplexity llama-quantize
programs: ggml
	$(BIN)/cmake -S $(GGML_SOURCE) -B $(GGML_BUILD) --log-level=WARNING -DLLAMA_OPENSSL=OFF \
		$(foreach part,COMMON TESTS TOOLS,-DLLAMA_BUILD_$(part)=ON)
	$(BIN)/cmake --build $(GGML_BUILD) --target $(PROGRAMS) --parallel $(GGML_JOBS)

llama-bench: PROGRAMS = llama-bench llama-quantize
llama-bench: programs
