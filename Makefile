PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint clean

demo: .venv/lab
	@$(BIN)/python -m lab.demo

test: .venv/dev
	$(BIN)/pytest $(TESTS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "yurthub needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/lab .venv/dev: pyproject.toml | $(BIN)/pip
	@echo "Installing Python packages into .venv ..."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(@F)]'
	@touch $@
