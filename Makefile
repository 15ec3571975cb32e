PYTHON ?= python3
BIN := .venv/bin
# The cluster tests mostly wait, so three at a time fit on two cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo demo-offline demo-failover demo-nfd dist release reference lock check test-unit test test-long test-kubeadm test-lowest compiled bench bench-shop fuzz lint clean

demo: .venv/lab
	@$(BIN)/python -m lab.demo

demo-offline: .venv/lab
	@$(BIN)/python -m lab.demo_offline

demo-failover: .venv/lab
	@$(BIN)/python -m lab.demo_failover

demo-nfd: .venv/lab
	@$(BIN)/python -m lab.demo_nfd

# ARCH is amd64 or arm64; by default this machine's.
dist: .venv/lab
	@$(BIN)/python -m release.bundle $(if $(ARCH),--arch $(ARCH))

# BASE is an image with Python 3.11 to build on, in place of the Containerfile's.
release: .venv/lab
	@$(BIN)/python -m release $(if $(BASE),--base $(BASE))

reference: .venv/lab
	$(BIN)/python -m release.reference docs/commands.md

# UPGRADE is "all" or some packages' names. Without it, only what pyproject.toml no longer allows is changed.
lock: .venv/dev
	$(BIN)/python -m release.lock $(if $(filter all,$(UPGRADE)),--upgrade,$(UPGRADE:%=--upgrade-package %))

# The loop for daily work: lint, and every test that needs no cluster.
check: compiled
	$(MAKE) --no-print-directory --jobs 2 --output-sync=target lint test-unit

test-unit: compiled
	$(BIN)/pytest -q --numprocesses 3 --dist worksteal -m "not long" --ignore tests/cluster --ignore tests/host

test: compiled
	$(PYTEST) -m "not long" $(TESTS)

test-long: compiled
	YURTHUB_TEST_HUB_SEEDS=0-1000 YURTHUB_TEST_SEEDS=12 YURTHUB_TEST_SCHEDULES=10000 YURTHUB_TEST_FAULTS=20 \
		YURTHUB_TEST_LEASE_SCHEDULES=1000 $(PYTEST) tests/robustness tests/cluster/test_chaos.py \
		tests/cluster/test_differential.py tests/cluster/test_site_leases_differential.py
	YURTHUB_TEST_WHOLE_ROLLOUT=1 $(PYTEST) tests/cluster/test_failures.py tests/cluster/test_standby.py
	YURTHUB_TEST_KILLS=200 $(PYTEST) tests/cluster/test_offline_crashes.py
	$(PYTEST) -m long

# As root, on Debian. It installs what the machine lacks.
test-kubeadm:
	@bash .ci/kubeadm $(or $(TESTS),tests/kubeadm)

# On the oldest versions that pyproject.toml allows: quick tests that between them use each dependency.
LOWEST_TESTS := tests/formats tests/kubewire/client/test_http2.py tests/kubewire/test_parsers.py \
	tests/kubewire/watchcache/test_cacher.py tests/poolapi/test_deltas.py tests/nfd_agent/rules
test-lowest: .venv/lowest/installed
	.venv/lowest/bin/pytest -q -p no:cacheprovider $(or $(TESTS),$(LOWEST_TESTS))

# With PYTHONDONTWRITEBYTECODE set, each hub that a test starts would compile the source again.
compiled: .venv/dev
	@$(BIN)/python -m compileall -q kubewire poolapi coordinator yurthub nfd_agent lab

# PARTS is "all" or some of the benchmarks. PEER is NAME=COMMAND, another proxy to compare.
bench: .venv/bench
	@$(BIN)/python -m compileall -q kubewire poolapi coordinator yurthub nfd_agent
	@$(BIN)/python -m bench $(PARTS) $(if $(PEER),--peer "$$PEER")

# A shop's day on the link. As root, on Debian. SHOP has its options: SHOP=--help lists them.
bench-shop: .venv/bench
	@$(BIN)/python -m bench.shop $(SHOP)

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

# The checkout is built with the locked tools, and brings in nothing that the lock lacks.
LOCKS := pyproject.toml $(wildcard requirements/*.txt)
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
.venv/lab .venv/bench: $(LOCKS) | $(BIN)/pip
	@echo "Installing Python packages into .venv ..."
	@$(PIP) --no-deps --require-hashes --requirement requirements/$(@F).txt
	@$(PIP) --no-deps --no-build-isolation --editable .
	@touch $@

# The developers' packages are many, and uv installs them with half of pip's work.
UV := $(BIN)/uv --quiet
.venv/dev .venv/fuzz: $(LOCKS) | $(BIN)/pip
	@echo "Installing Python packages into .venv ..."
	@$(PIP) --require-hashes --requirement requirements/installer.txt
	@$(UV) pip install --python .venv --require-hashes --compile-bytecode --requirement requirements/$(@F).txt
	@$(UV) pip install --python .venv --no-deps --no-build-isolation --editable .
	@touch $@

.venv/lowest/installed: .venv/dev
	@$(UV) venv --clear --python $(BIN)/python $(@D)
	@$(UV) pip install --python $(@D) --require-hashes --compile-bytecode --requirement requirements/lowest.txt
	@$(UV) pip install --python $(@D) --no-deps --no-build-isolation --editable .
	@touch $@
