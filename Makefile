# Each target does all of its own set-up. It needs Python 3.11 or later and a C++ compiler.

PYTHON ?= python3
BIN := .venv/bin
PIN := $(shell cat vendor/llama.cpp/pin)
LLAMA_FLAGS := $(strip -DGGML_RPC=ON -DLLAVA_BUILD=OFF $(CMAKE_ARGS))

# llama.cpp takes minutes to compile, so every checkout shares one build for each pin and set of flags.
BUILDS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/llama_actors/build
llama_ROOT ?= $(BUILDS)/$(PIN)-$(firstword $(shell echo '$(LLAMA_FLAGS)' | cksum))
INSTALLED := .venv/installed-$(firstword $(shell echo '$(llama_ROOT) $(WERROR) $(SANITIZE)' | cksum))
NATIVE_SOURCES := CMakeLists.txt $(wildcard csrc/*/* vendor/llama.cpp/*)

.PHONY: demo test test-ray lint install bench soak upgrade clean

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest $(ARGS)

# Ray looks up outside addresses by itself, so it gets a network that has only loopback.
test-ray: install
	unshare --map-root-user --net $(BIN)/python -m tests.support.loopback $(BIN)/pytest -m ray $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/pip install --quiet --group bench
	$(BIN)/python -m benchmarks $(ARGS)

# Python itself is not built with AddressSanitizer, so its run-time has to be loaded first.
ASAN := LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0

soak: install
	$(if $(SANITIZE),$(ASAN)) $(BIN)/python -m tests.support.soak $(ARGS)

upgrade: .venv/ready
	$(BIN)/python -m tools.upgrade $(TO) $(ARGS)

install: $(INSTALLED)

clean:
	rm -rf .venv build

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group dev
	touch $@

$(llama_ROOT): | .venv/ready
	@echo "Compiling llama.cpp into $@. This happens once, and takes 5 to 15 minutes."
	rm -rf "$@.partial"
	CMAKE_ARGS='$(LLAMA_FLAGS)' $(BIN)/pip install --quiet --no-deps --no-cache-dir \
		--no-binary llama-cpp-python --target "$@.partial" llama-cpp-python==$(PIN)
	mv "$@.partial" "$@"

$(INSTALLED): .venv/ready $(NATIVE_SOURCES) | $(llama_ROOT)
	PATH="$(CURDIR)/$(BIN):$$PATH" llama_ROOT="$(llama_ROOT)" pip install --quiet --no-build-isolation \
		-C build-dir=build/$(@F) -C cmake.define.LLAMA_ACTORS_WERROR=$(or $(WERROR),OFF) \
		-C cmake.define.LLAMA_ACTORS_SANITIZE=$(or $(SANITIZE),OFF) --editable .
	rm -f .venv/installed-*
	touch $@
