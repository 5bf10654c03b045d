PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv/tools

.PHONY: serve test test-deploy lint install redis tools

serve: install
	$(BIN)/latentgate serve $(ARGS)

# Many tests wait on other processes, so three files run at a time, each on one thread.
test: install redis
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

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
