# Every target sets up what it needs. docs/development.md describes them.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

# Environments outside the checkout, kept between runs because each holds gigabytes.
ENVIRONMENTS ?= /tmp/flashpool-environments
# Triton 3.6, which comes with torch 2.11, cannot interpret loops under NumPy 2.4.
oldest_PACKAGES := torch==2.11.0 llvmlite==0.45.0 numba 'numpy<2.4'
newest_PACKAGES := torch==2.14.1 llvmlite==0.50.0
vision_PACKAGES := $(newest_PACKAGES) torchvision==0.29.1 torch_geometric==2.8.1 timm==1.0.32 \
	captum==0.9.0 kornia==0.10.0
VISION := $(ENVIRONMENTS)/vision

# Test processes share the cores, so their idle threads must sleep rather than spin.
SHARED := OMP_WAIT_POLICY=passive

# Tests start many interpreters, which would each compile all that they import. So pip need compile nothing.
unexport PYTHONDONTWRITEBYTECODE

CASES ?= 100000
SEED ?= 0
PROGRAMS ?= 20000
FIRST ?= 0
BACKEND ?= flashpool

.PHONY: demo test test-all test-slow test-vision test-oldest lint test-large fuzz test-install test-versions gpu figures
.PHONY: docs pictures fuzz-programs test-newest test-without-torch test-windows test-arm

demo: .venv/has-flashpool
	$(BIN)/python -m benchmarks.demo

test: lint
	$(SHARED) $(BIN)/pytest -n 2 -m "not slow"

# Everything that CI runs besides `make test`.
test-all: test-slow test-newest test-oldest test-without-torch

test-slow: .venv/has-tools
	$(SHARED) $(BIN)/pytest -n 2 -m slow

test-vision: $(VISION)/has-packages
	$(SHARED) $(VISION)/bin/python -m pytest -n 2 tests/vision

# torchvision's environment has the newest torch.
test-newest: test-vision
	$(SHARED) $(VISION)/bin/python -m pytest -n 2 -m "not slow"

test-without-torch:
	$(PYTHON) scripts/check_install.py --without-torch

test-oldest: $(ENVIRONMENTS)/oldest/has-packages
	$(SHARED) $(ENVIRONMENTS)/oldest/bin/python -m pytest -n 2 -m "not slow"

docs: .venv/has-tools
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

pictures: .venv/has-tools
	$(BIN)/python scripts/draw_pictures.py

lint: .venv/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Without huge pages from PyTorch's allocator, page faults are most of the time.
test-large: .venv/has-tools
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest --large -m large

fuzz: .venv/has-flashpool
	PYTHONPATH=tests $(BIN)/python -m support.fuzz --cases $(CASES) --seed $(SEED)

fuzz-programs: .venv/has-flashpool
	PYTHONPATH=tests $(BIN)/python -m support.programs --programs $(PROGRAMS) --first $(FIRST) --backend $(BACKEND)

test-install:
	$(PYTHON) scripts/check_install.py

test-versions: test-with-oldest test-with-newest

test-with-oldest test-with-newest: test-with-%: $(ENVIRONMENTS)/%/has-packages
	$(SHARED) $(ENVIRONMENTS)/$*/bin/python -m pytest -n 2

test-windows test-arm: test-%:
	$(PYTHON) scripts/emulate.py --environments $(ENVIRONMENTS) $*

# A GPU machine brings its own torch and Triton, so this installs nothing.
gpu:
	scripts/gpu_check

figures: .venv/has-peers $(VISION)/has-packages
	PYTHONPATH=$(CURDIR)/src $(BIN)/python -m benchmarks.record --vision-python $(VISION)/bin/python $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-flashpool: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch]' scipy
	touch $@

.venv/has-peers: .venv/has-tools
	$(INSTALL) '.[examples,peers]'
	$(INSTALL) . --no-deps openvino
	touch $@

$(ENVIRONMENTS)/%/has-packages: pyproject.toml Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile $($*_PACKAGES) --editable '.[test]'
	touch $@

$(VISION)/has-packages: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv $(VISION)
	grep -v '^torch==' constraints.txt > $(VISION)/constraints.txt
	$(VISION)/bin/python -m pip install --quiet --no-compile --constraint $(VISION)/constraints.txt \
		$(vision_PACKAGES) --editable '.[vision]'
	touch $@

.venv/has-tools: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@
