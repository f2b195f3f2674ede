TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL := setup.py $(wildcard dist_mars/*/*.cpp dist_mars/kernels/*.h)

.PHONY: train test test-fast test-torch gpu-check

train: $(VENV)/installed
	$(BIN)/dist-mars train $(ARGS)

# mypy runs beside the tests: the first time, it takes a while on one core.
test-fast: SELECT := -m "not slow"
test test-fast: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy & $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(SELECT) $(ARGS); tests=$$?; wait $$! && exit $$tests

# The suite on another release, in an environment of its own: make test-torch TORCH=2.11.0
test-torch:
	$(MAKE) VENV=.venv-$(TORCH) .venv-$(TORCH)/installed-test
	.venv-$(TORCH)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Uses the torch and Triton that $(PYTHON) already has, and no network.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

# Most modules of these packages are never imported, so Python compiles them on first use.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

$(VENV)/installed: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==$(TORCH)
	$(INSTALL) torch==$(TORCH) -e .
	touch $@

# Apart from `installed`, to build the kernel once. uv takes half of pip's time for this many
# packages. The tests need timm's optimizers only, so its torchvision stays out.
$(VENV)/installed-test: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==$(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python torch==$(TORCH) -e '.[test]'
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps timm==1.0.32
	touch $@ $(VENV)/installed
