# Every target sets up its own virtual environment. `make test PYTHON=/path/to/python` picks the interpreter.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# The versions that the tests use. pyproject.toml has the lower bounds.
TORCH := torch==2.16.0 torchvision==0.29.2

.PHONY: demo test test-oldest bench gpu

demo: .venv/has-demo
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

test-oldest: .venv-oldest/ready
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -q tests/adapters tests/backbones tests/core tests/lean_training tests/optim tests/stacks tests/storage tests/utils

bench: .venv/has-bench
	$(BIN)/python benchmarks/cost.py

gpu: .venv/has-test
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA GPU')"
	$(BIN)/pytest -q tests/test_cuda.py tests/optim tests/recipes/training/test_cuda_runs.py
	$(BIN)/python benchmarks/cost.py gpu --device cuda --seconds 1
	$(BIN)/python benchmarks/epoch.py lora arc arc+compile+cuda_graph --device cuda --precision bfloat16

.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install $(TORCH) --editable ".[$*]"
	touch $@

.venv-oldest/ready: pyproject.toml requirements-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --requirement requirements-oldest.txt --editable .
	touch $@
