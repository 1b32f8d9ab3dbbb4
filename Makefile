# Every target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: install run test test-triton test-gpu bench-gpu soak lint

install: $(VENV)/.installed

# A machine with an NVIDIA card needs the cuda extra, unless ARGS has --device cpu.
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo yes)
WANTS_CPU = $(findstring --device cpu,$(subst =, ,$(ARGS)))
run: $(VENV)/.installed $(if $(WANTS_CPU),,$(if $(HAS_GPU),$(VENV)/.installed-cuda))
	$(BIN)/brim serve $(MODEL) $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-triton: $(VENV)/.installed-test
	$(BIN)/pytest tests/cuda $(ARGS)

test-gpu: $(VENV)/.installed-test
	BRIM_TEST_GPU=1 $(BIN)/pytest tests/cuda $(ARGS)

bench-gpu: $(VENV)/.installed-test
	$(BIN)/python benchmarks/gpu.py $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("brim needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing brim in $(VENV) ..."
	@$(PIP) --editable .
	@touch $@

$(VENV)/.installed-cuda: $(VENV)/.installed
	@echo "Adding torch and Triton for the GPU (several GB) ..."
	@$(PIP) --editable '.[cuda]'
	@touch $@

$(VENV)/.installed-test: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing brim and what its tests need in $(VENV) ..."
	@$(PIP) --constraint constraints.txt --editable '.[test]'
	@touch $(VENV)/.installed $@
