# Each target sets up .venv on top of the torch that $(PYTHON) has, or installs one if it has none.
PYTHON ?= python3
# Files or folders of tests, by default all.
TESTS ?=
# Parts of the benchmark, by default all.
PARTS ?=
BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 14 --dist worksteal
# Packages are installed uncompiled, so without this each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest test-newest lint measure

demo: .venv/bench.ready
	$(BIN)/hotops bench resnet50

test: .venv/test.ready
	$(BIN)/python $(PYTEST) $(TESTS)

# The whole of each grid that `test` samples, and the slow tests.
test-all: .venv/test.ready
	TEST_ALL=1 $(BIN)/python $(PYTEST) $(TESTS)

# In environments of their own, with the oldest and the newest torch that hotops supports.
test-oldest: .venv-oldest/oldest.ready
	.venv-oldest/bin/python $(PYTEST) $(TESTS)

test-newest: .venv-newest/newest.ready
	.venv-newest/bin/python $(PYTEST) $(TESTS)

lint: .venv/lint.ready
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -c "from importlinter.cli import lint_imports_command as run; run()"

# What was measured is published even if something else failed.
measure: .venv/measure.ready
	$(BIN)/python benchmarks/measure.py $(PARTS); status=$$?; $(BIN)/python benchmarks/publish/run.py && exit $$status

$(patsubst %,.venv/%.ready,bench test lint measure) .venv-oldest/oldest.ready .venv-newest/newest.ready: pyproject.toml scripts/environment.py
	$(PYTHON) scripts/environment.py $(basename $(@F))
	@touch $@
