PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint install redis

serve: install
	$(BIN)/latentgate serve $(ARGS)

test: install redis
	$(BIN)/pytest $(ARGS)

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
