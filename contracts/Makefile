# `make artifacts` compiles the contracts into tdml/chain/v2/artifacts; `make check` checks them.
# Both need Python, Node.js and npm, and install everything else themselves.

PYTHON ?= python3
TOOLS := ../.tools
NODE := node_modules/.installed
SOLCX := $(TOOLS)/solcx/.installed
SLITHER := $(TOOLS)/slither/.installed

# The native binary, since npm's `forge` wrapper exits 0 when tests fail.
FORGE_BIN := node_modules/@foundry-rs/forge-*/bin

.PHONY: artifacts check forge slither match lint

artifacts: $(NODE) $(SOLCX)
	$(TOOLS)/solcx/bin/python build.py

check: $(NODE)
	$(MAKE) --no-print-directory -j2 forge slither match lint

forge: $(NODE)
	$(FORGE_BIN)/forge test -vv

slither: $(NODE) $(SLITHER)
	PATH="$$(cd $(FORGE_BIN) && pwd):$$PATH" $(TOOLS)/slither/bin/slither slither.input.json

match: $(NODE) $(SOLCX)
	$(TOOLS)/solcx/bin/python build.py --check

lint: $(NODE)
	node_modules/.bin/solhint --disc --noPoster --max-warnings 0 'src/*.sol'
	$(FORGE_BIN)/forge fmt --check

$(NODE): package.json package-lock.json
	npm ci --ignore-scripts
	touch $@

# Each tool has its own environment: slither needs an older web3 than TDML does.
$(TOOLS)/%/.installed: %.requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@
