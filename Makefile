PYTHON ?= python3
BIN := .venv/bin
# The cluster tests mostly wait, so three at a time fit on two cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo demo-offline demo-nfd dist reference test test-long compiled bench fuzz lint clean

demo: .venv/lab
	@$(BIN)/python -m lab.demo

demo-offline: .venv/lab
	@$(BIN)/python -m lab.demo_offline

demo-nfd: .venv/lab
	@$(BIN)/python -m lab.demo_nfd

# ARCH is amd64 or arm64; by default this machine's.
dist: .venv/lab
	@$(BIN)/python -m release.bundle $(if $(ARCH),--arch $(ARCH))

reference: .venv/lab
	$(BIN)/python -m release.reference docs/commands.md

test: compiled
	$(PYTEST) -m "not long" $(TESTS)

test-long: compiled
	YURTHUB_TEST_SEEDS=12 YURTHUB_TEST_SCHEDULES=10000 YURTHUB_TEST_FAULTS=20 $(PYTEST) \
		tests/robustness tests/cluster/test_differential.py tests/cluster/test_chaos.py
	YURTHUB_TEST_WHOLE_ROLLOUT=1 $(PYTEST) tests/cluster/test_failures.py tests/cluster/test_standby.py
	YURTHUB_TEST_KILLS=200 $(PYTEST) tests/cluster/test_offline_crashes.py
	$(PYTEST) -m long

# With PYTHONDONTWRITEBYTECODE set, each hub that a test starts would compile the source again.
compiled: .venv/dev
	@$(BIN)/python -m compileall -q kubewire coordinator yurthub nfd_agent lab

# PARTS is "all" or some of the benchmarks. PEER is NAME=COMMAND, another proxy to compare.
bench: .venv/bench
	@$(BIN)/python -m compileall -q kubewire coordinator yurthub nfd_agent
	@$(BIN)/python -m bench $(PARTS) $(if $(PEER),--peer "$$PEER")

fuzz: .venv/dev .venv/fuzz
	$(BIN)/python -m tests.fuzz.guided --seconds $(or $(FUZZ_SECONDS),600)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf dist .venv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "yurthub needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/lab .venv/bench .venv/fuzz .venv/dev: pyproject.toml | $(BIN)/pip
	@echo "Installing Python packages into .venv ..."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(@F)]'
	@touch $@
