PYTHON ?= python3
BIN := .venv/bin
ANVIL := .tools/node_modules/@foundry-rs/anvil

# The dev install skips compiling, which pays only if Python keeps what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all chaos check check-python check-contracts bench artifacts tools clean

demo: .venv/.installed  ## Train on a local network with one cheat in it
	$(BIN)/tdml demo

test: .venv/.installed-dev  ## The tests that CI runs
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-all: .venv/.installed-dev  ## Those, and the slow ones
	$(BIN)/pytest -m ""

chaos: .venv/.installed-dev  ## Kill, pause and cut off every role in every phase
	$(BIN)/pytest -m "" tests/end_to_end/test_chaos.py

check: check-python check-contracts  ## Lint, types, layers and contracts; needs Node.js

check-python: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-contracts:
	$(MAKE) -C contracts check

bench: .venv/.installed-dev  ## Compare speed with Flower and plain PyTorch
	$(BIN)/python -m benchmarks.speed

artifacts:  ## Compile the contracts into tdml/chain/v1/artifacts
	$(MAKE) -C contracts artifacts

tools: $(ANVIL)  ## anvil, for the tests that run against a second kind of chain

clean:
	rm -rf .venv .tools contracts/node_modules

$(ANVIL):
	npm install --prefix .tools --no-audit --no-fund @foundry-rs/anvil@1.7.1

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/.installed
