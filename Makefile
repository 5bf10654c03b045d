PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv/tools

.PHONY: serve test test-deploy lint install redis tools

serve: install
	$(BIN)/latentgate serve $(ARGS)

test: install redis
	$(BIN)/pytest $(ARGS)

# The chart, the compose file, Prometheus, nginx, and the playground in Chromium.
test-deploy: install redis tools
	PATH="$$PATH:/usr/sbin:$(CURDIR)/$(TOOLS)/bin" $(BIN)/pytest tests/deploy $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

redis:
	@.ci/install-redis

tools:
	@.ci/install-tools $(TOOLS)
