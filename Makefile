PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Idle OpenMP threads would spin on the cores of the other workers.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal --quiet
# Without MAKEFLAGS, ninja uses every core and not make's job slots.
COMPILE := MAKEFLAGS= $(BIN)/python setup.py --quiet build_ext --inplace
BENCH = $(BIN)/pytest bench --quiet $(ONLY)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Each CUDA architecture takes minutes to compile, so a clone builds this machine's, or one.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>&1 | tr -d . \
	| grep -x '[0-9]*' | sort -nu)
export PYCSX_CUDA_ARCHS ?= $(or $(GPUS),90)
export PYCSX_AVX512 ?= $(shell grep -cm1 avx512f /proc/cpuinfo)
# Without cached bytecode, each process of the tests would compile pycsx again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test sanitize lint format build compile bench docs check-install

demo: build
	$(BIN)/pycsx demo

test: lint
	$(PYTEST)

# The C++ library is preloaded so that AddressSanitizer can find the function that throws.
sanitize: build
	PYCSX_SANITIZE=1 ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))" \
	$(PYTEST) --capture=sys tests/ops tests/solvers

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

build: .venv/dev
	$(COMPILE)

compile: .venv/tools
	$(COMPILE)

bench: build .venv/bench-dependencies
	$(BENCH)
	OMP_NUM_THREADS=1 $(BENCH)
	$(BIN)/python -m bench.scoreboard

docs: build
	$(BIN)/mkdocs build --strict

check-install: build
	$(BIN)/pytest tests/check_install.py

# The build tools stay in the environment, so that later builds are incremental.
.venv/tools: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip setuptools pybind11 ninja
	touch $@

.venv/%-dependencies: .venv/tools
	$(INSTALL) --no-build-isolation --only-deps '.[all,$*]'
	touch $@

# The kernels need none of the dependencies, so they compile while those install.
.venv/dev: .venv/tools
	$(MAKE) --no-print-directory --jobs=2 compile .venv/dev-dependencies
	$(INSTALL) --no-build-isolation --no-deps --editable .
	touch $@
