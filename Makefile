PYTHON ?= python3
BIN := .venv/bin

# Packages are installed without bytecode, so the first import must be allowed to store it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-heavy test-platforms smoke-platforms lint docs gpu-check gpu-bench gpu-tests

run: .venv/lab
	$(BIN)/python examples/train_digits.py

# Idle threads that spin would take the cores from the other worker.
test: .venv/dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

# The slowest tests, pretrained models, tensors of more than 2^31 elements, and installing from a wheel and from git.
test-heavy: .venv/dev
	$(BIN)/pytest -q -m heavy

# Other Pythons, torch's oldest release, and emulated systems. They need micromamba, x86 Debian or Ubuntu, and 25 GB.
test-platforms: smoke-platforms
	platforms/python.sh 3.12
	TORCH=2.11.0 platforms/python.sh 3.13 --wide
	platforms/python.sh 3.14
	platforms/arm.sh linux --wide
	platforms/arm.sh apple --wide

smoke-platforms: .venv/dev
	platforms/python.sh 3.14t --threads
	platforms/windows.sh

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The API reference, in site/. Any warning fails it.
docs: .venv/dev
	$(BIN)/python docs/api/build.py

# Installs nothing: $(PYTHON) must have torch, Triton, pytest, platformdirs, filelock and, in a terminal, rich.
# Each step runs even if another has failed, and the exit status tells whether all passed.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'gpu-check needs a GPU, and torch sees none')"
	$(MAKE) --keep-going --jobs=1 gpu-bench gpu-tests

gpu-bench:
	PYTHONPATH=src $(PYTHON) -m normkit bench --device cuda --dtype bfloat16 --seconds 0.3 --json gpu-bench.json

gpu-tests:
	$(PYTHON) -m pytest -q -m gpu $(if $(shell $(PYTHON) -c "import xdist; print(1)" 2>/dev/null),-n 8) \
		tests/kernels tests/layers tests/ops/test_compile.py tests/ops/test_derivatives.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/lab .venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(@F)]"
	touch $@
