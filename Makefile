PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
ANVIL := .tools/node_modules/@foundry-rs/anvil
AARCH64 := .tools/aarch64/python
WINE := .tools/wine/python
SEAWEED := .tools/seaweedfs/bin/weed
SECOND_TORCH := .tools/second-torch

# The dev install skips compiling, which pays only if Python keeps what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-anvil test-portable test-windows test-all chaos
.PHONY: check check-python check-contracts bench artifacts tools aarch64 second-torch goldens clean

demo: .venv/.installed  ## Train on a local network with one cheat in it
	$(BIN)/tdml demo

test: .venv/.installed-dev  ## The quick tests
	$(PYTEST)

test-slow: .venv/.installed-dev  ## The end-to-end tests that CI runs
	$(PYTEST) -m "slow and not exhaustive"

test-anvil: .venv/.installed-dev $(ANVIL)  ## The main end-to-end tests, on an independent chain
	$(PYTEST) --anvil -m main_case tests/end_to_end

test-portable: .venv/.installed-dev aarch64  ## Golden digests on other instruction sets
	$(BIN)/pytest -n 2 -m other_machine tests/arithmetic/test_other_machines.py

test-windows: .venv/.installed-dev $(WINE)  ## The client on Python for Windows, under Wine
	$(BIN)/pytest -m "" tests/windows

test-all: test test-slow test-anvil test-portable second-torch $(SEAWEED)  ## Those, and what CI leaves out
	$(BIN)/pytest -m exhaustive

chaos: .venv/.installed-dev $(SEAWEED)  ## Kill, pause and cut off every role in every phase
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

aarch64: $(AARCH64)  ## Python and PyTorch for aarch64, under qemu; needs Debian 12

second-torch: $(SECOND_TORCH)/.installed  ## Another PyTorch release, to put on PYTHONPATH; 5 GB

goldens: .venv/.installed-dev  ## Rewrite the golden jobs and digests of portable arithmetic
	TDML_BACKENDS= $(BIN)/python -m tests.arithmetic.goldens.make

clean:
	rm -rf .venv .tools contracts/node_modules

$(ANVIL):
	npm install --prefix .tools --no-audit --no-fund @foundry-rs/anvil@1.7.1

$(SEAWEED):
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/seaweedfs --channel conda-forge seaweedfs

$(AARCH64): tests/arithmetic/goldens/install_aarch64.sh constraints.txt | .venv/.installed
	PYTHON=$(BIN)/python $< $(@D)

$(WINE): tests/windows/install_wine.sh constraints.txt | .venv/.installed
	PYTHON=$(BIN)/python $< $(@D)

$(SECOND_TORCH)/.installed: | .venv/.installed
	rm -rf $(@D)
	mkdir -p $(@D)
	grep -v '^torch==' constraints.txt >$(@D)/constraints.txt
	$(BIN)/pip install --quiet --no-compile --target $(@D) -c $(@D)/constraints.txt torch==2.14.1
	touch $@

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/.installed
