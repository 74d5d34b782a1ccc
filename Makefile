# Each target does all of its own set-up. It needs Python 3.11 or later and a C++ compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIN := $(shell cat vendor/llama.cpp/pin)

# Container images often set this. With an editable install, every process would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# Only these values switch them on. To make's `if`, RELEASE=OFF would be as true as any other text.
IS_RELEASE := $(filter ON,$(RELEASE))
SANITIZER := $(filter address thread,$(SANITIZE:ON=address))

# A release holds one CPU backend for each family of CPUs, and loads the best that the machine can run.
# RDMA would switch itself on, and add a library to the wheel, wherever libibverbs is installed.
RELEASE_FLAGS := -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON -DGGML_RPC_RDMA=OFF
LLAMA_FLAGS := $(strip -DGGML_RPC=ON $(if $(IS_RELEASE),$(RELEASE_FLAGS)) $(CMAKE_ARGS))
COMPILE_TIME := $(if $(IS_RELEASE),about 26 CPU-minutes,up to 13 minutes on two cores)

# llama.cpp is that slow to compile, so every checkout shares one build for each pin and set of flags.
# Machines can share a home folder too, and a native build may use all that its CPU has.
BUILDS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/llama_actors/build
NATIVE_CPU = $(firstword $(shell cc -march=native -dM -E - </dev/null 2>&1 | LC_ALL=C sort | cksum))
CPU := $(if $(findstring GGML_NATIVE=OFF,$(LLAMA_FLAGS)),$(shell uname -m),$(NATIVE_CPU))
PINNED := $(BUILDS)/$(PIN)-$(firstword $(shell echo '$(LLAMA_FLAGS)' | cksum))-$(CPU)
llama_ROOT ?= $(PINNED)
INSTALLED := $(VENV)/installed-$(firstword $(shell echo '$(llama_ROOT) $(WERROR) $(SANITIZER)' | cksum))
NATIVE_SOURCES := CMakeLists.txt $(wildcard csrc/*/* $(llama_ROOT)/lib*/libllama.*) \
	$(addprefix vendor/llama.cpp/,llama.cmake bundle.py NOTICE)

.PHONY: demo test test-soak test-pythons test-floors test-postgres test-faults test-ray test-models \
	test-kernels test-gpu prepare-gpu test-installs lint install llama llama-prefix llama-server wheel \
	bench soak upgrade clean

demo: install
	$(BIN)/python examples/demo.py

# Threads that spin while they wait would starve the other worker.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-soak: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 -m "soak and not postgres" $(ARGS)

# Each has an environment of its own, and all share the compiled llama.cpp.
PYTHONS ?= python3.11 python3.12 python3.13 python3.14

test-pythons:
	for python in $(PYTHONS); do \
		$(MAKE) test PYTHON="$$python" VENV="build/venv-$${python##*/}" || exit; \
	done

test-floors:
	mkdir -p build
	$(PYTHON) -m tools.floors > build/floors.txt
	PIP_CONSTRAINT="$(CURDIR)/build/floors.txt" $(MAKE) test VENV=build/venv-floors

# Both start a server of their own, from Debian's postgresql or the like.
test-postgres: install
	$(BIN)/pytest -n 2 -m postgres tests/fleet tests/test_soak.py $(ARGS)

test-faults: install
	$(BIN)/python -m tests.fleet.faults $(ARGS)

# Ray looks up outside addresses by itself, so it gets a network that has only loopback.
test-ray: install
	unshare --map-root-user --net $(BIN)/python -m tests.support.loopback $(BIN)/pytest -m ray $(ARGS)

test-models: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 -m "models or not models" tests/models tests/speculation $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user, or the like.
test-kernels: install
	$(BIN)/pytest -n 2 -m kernels tests/native $(ARGS)

# With `CMAKE_ARGS=-DGGML_CUDA=ON` or the like. Once `prepare-gpu` has run, `test-gpu` needs no network.
BENCH ?= one-stream eight-streams stall cancel chats typed embed

test-gpu: prepare-gpu
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)
	$(BIN)/python -m benchmarks $(BENCH) --against llama-server --no-save $(BENCH_ARGS)

prepare-gpu: llama-server
	$(BIN)/python -c "from tests.models import written; written.names()"
	$(BIN)/llama-actors pull HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/llama-actors pull sentence-transformers/all-MiniLM-L6-v2

test-installs: install
	$(BIN)/pip install --quiet --group release
	$(MAKE) llama RELEASE=ON
	$(BIN)/pytest -m installs tests/installs $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: llama-server
	$(BIN)/pip install --quiet --group bench
	$(BIN)/python -m benchmarks $(ARGS)

# Python itself is not built with a sanitizer, so its run-time has to be loaded first.
PRELOAD = LD_PRELOAD="$$(c++ -print-file-name=$(1)) $$(c++ -print-file-name=libstdc++.so)"
UNDER_address := env $(call PRELOAD,libasan.so) ASAN_OPTIONS=detect_leaks=0
UNDER_thread := setarch --addr-no-randomize env $(call PRELOAD,libtsan.so) \
	TSAN_OPTIONS="halt_on_error=1 suppressions='$(CURDIR)/tests/support/soak/races.txt'"

soak: install
	OMP_WAIT_POLICY=passive $(UNDER_$(SANITIZER)) $(BIN)/python -m tests.support.soak $(ARGS)

llama-server: install
	$(BIN)/python -m tools.upstream

upgrade: $(VENV)/ready
	$(BIN)/python -m tools.upgrade $(TO) $(ARGS)

install: $(INSTALLED)

# Both print where llama.cpp is. Only the first compiles it, if need be.
llama: | $(llama_ROOT)
	@echo "$(llama_ROOT)"

llama-prefix:
	@echo "$(llama_ROOT)"

# Repairing copies in the system libraries that users may lack, and gives the wheel its platform tag.
DIST ?= dist
REPAIR := $(if $(filter Darwin,$(shell uname)),delocate-wheel,auditwheel repair)

wheel: $(VENV)/ready
	$(BIN)/pip install --quiet --group release
	$(MAKE) llama RELEASE=ON
	rm -rf build/wheel
	llama_ROOT="$$($(MAKE) --silent --no-print-directory llama-prefix RELEASE=ON)" \
		$(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" $(REPAIR) --wheel-dir "$(DIST)" build/wheel/*.whl

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group dev
	touch $@

# Not a rule for llama_ROOT: a mistyped prefix must be an error, and no place to compile into.
$(PINNED): | $(BIN)/pip
	@echo "Compiling llama.cpp into $@. This happens once, and takes $(COMPILE_TIME)."
	rm -rf "$@.partial"
	CMAKE_ARGS='$(LLAMA_FLAGS) "-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/vendor/llama.cpp/lean.cmake"' \
		$(BIN)/pip install --quiet --no-deps --no-cache-dir \
		--no-binary llama-cpp-python --target "$@.partial" llama-cpp-python==$(PIN)
	mv "$@.partial" "$@"

$(INSTALLED): $(VENV)/ready $(NATIVE_SOURCES) | $(llama_ROOT)
	PATH="$(abspath $(BIN)):$$PATH" llama_ROOT="$(llama_ROOT)" pip install --quiet --no-build-isolation \
		-C 'build-dir=build/{cache_tag}-$(@F)' -C cmake.define.LLAMA_ACTORS_WERROR=$(or $(WERROR),OFF) \
		-C cmake.define.LLAMA_ACTORS_SANITIZE=$(or $(SANITIZER),OFF) --editable .
	rm -f $(VENV)/installed-*
	touch $@
