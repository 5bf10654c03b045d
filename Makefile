PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv/tools
CLIENTS := .venv/clients

.PHONY: serve test test-slow test-deploy test-clients test-wheel lint install redis tools

serve: install
	$(BIN)/latentgate serve $(ARGS)

# Many tests wait on other processes, so three files run at a time, each on one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile

test: install redis
	$(PYTEST) -m 'not slow' $(ARGS)

# Large inputs, and whole matrices of families, formats and GPU architectures.
test-slow: install redis
	$(PYTEST) -m slow $(ARGS)

# The chart, the compose file, Prometheus, nginx, and the playground in Chromium.
test-deploy: install redis tools
	PATH="$$PATH:/usr/sbin:$(CURDIR)/$(TOOLS)/bin" $(BIN)/pytest tests/deploy $(ARGS)

# Agent and RAG frameworks, in an environment of their own. It needs Node.js.
test-clients: install redis $(CLIENTS)/installed
	$(BIN)/pytest tests/clients $(ARGS)

# The wheel serves, with the lowest versions that it admits and the newest. It downloads several GB.
test-wheel: install
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/check-wheel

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

$(CLIENTS)/installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --no-compile --requirement tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS)
	touch $@

redis:
	@.ci/install-redis

tools:
	@.ci/install-tools $(TOOLS)
