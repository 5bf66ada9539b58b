PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
ANVIL := .tools/node_modules/@foundry-rs/anvil

# The dev install skips compiling, which pays only if Python keeps what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-anvil test-all chaos
.PHONY: check check-python check-contracts bench artifacts tools clean

demo: .venv/.installed  ## Train on a local network with one cheat in it
	$(BIN)/tdml demo

test: .venv/.installed-dev  ## The quick tests
	$(PYTEST)

test-slow: .venv/.installed-dev  ## The end-to-end tests that CI runs
	$(PYTEST) -m "slow and not exhaustive"

test-anvil: .venv/.installed-dev $(ANVIL)  ## The main end-to-end tests, on an independent chain
	$(PYTEST) --anvil -m main_case tests/end_to_end

test-all: test test-slow test-anvil  ## Those, and the exhaustive tests that CI leaves out
	$(BIN)/pytest -m exhaustive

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

artifacts:  ## Compile the contracts into tdml/chain/v2/artifacts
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
