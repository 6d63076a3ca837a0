# Every target sets up what it needs in .venv. ARGS goes to the runner or to pytest:
#   make run ARGS="cache=block_wise_fp8"
PYTHON ?= python3
FD_OPS_CUDA ?= AUTO
FD_OPS_ILUVATAR ?= OFF
FD_OPS_XPU ?= OFF
DEVICE_OPTIONS := FD_OPS_CUDA FD_OPS_CUDA_ARCHS \
  FD_OPS_ILUVATAR FD_OPS_COREX_ROOT FD_OPS_XPU FD_OPS_XRE_ROOT
BASELINE ?= .benchmarks/$(shell uname -n).json
BIN := $(CURDIR)/.venv/bin
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
export PATH := $(BIN):$(PATH)

.PHONY: run test test-all test-card bench lint docs build

run: build
	$(BIN)/python -m runner $(ARGS)

PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

test: build .venv/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: build .venv/.test
	$(PYTEST) $(ARGS)

# For DEVICE=xpu or iluvatar. The extra `test` would put Paddle's CPU wheel over the vendor's build.
test-card: build
	$(BIN)/python -m pip install --quiet pytest
	$(BIN)/python -m pytest --device=$(DEVICE) tests/ops tests/transfer/test_swap*.py $(ARGS)

# The first run saves the baseline, and later ones fail where they are slower.
bench: build .venv/.test
	$(BIN)/python -m pytest tests/benchmarks --baseline=$(BASELINE) \
	  --benchmark-columns=min,median,rounds $(ARGS)

lint: .venv/.lint .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# Writes docs/api.md from the docstrings.
docs: build .venv/.test
	$(BIN)/python docs/make_api.py

# Compiles what has changed and puts the libraries into fd_ops/.
build: .venv/.base
	$(BIN)/cmake -S . -B build/dev -G Ninja --log-level=WARNING \
	  -DPython_EXECUTABLE=$(BIN)/python \
	  $(foreach option,$(DEVICE_OPTIONS),$(if $($(option)),'-D$(option)=$($(option))'))
	$(BIN)/cmake --build build/dev
	$(BIN)/cmake --install build/dev --prefix . > /dev/null

# The editable install only points at the source tree; `build` does the compiling.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --config-settings=wheel.cmake=false \
  --config-settings=editable.mode=inplace --editable

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) . cmake ninja pybind11
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.base
	$(INSTALL) '.[$*]'
	touch $@
