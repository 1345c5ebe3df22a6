# Each target sets up .venv on top of the torch that $(PYTHON) has, or installs one if it has none.
PYTHON ?= python3
# The tests to run, by default all.
TESTS ?=
BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-oldest lint measure

demo: .venv/bench.ready
	$(BIN)/hotops bench resnet50

test: .venv/test.ready
	$(BIN)/python $(PYTEST) $(TESTS)

# In an environment of its own, with the oldest torch that hotops supports.
test-oldest: .venv-oldest/oldest.ready
	.venv-oldest/bin/python $(PYTEST) $(TESTS)

lint: .venv/lint.ready
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -c "from importlinter.cli import lint_imports_command as run; run()"

measure: .venv/measure.ready
	benchmarks/run.sh
	$(BIN)/python benchmarks/publish/run.py

.venv/bench.ready .venv/test.ready .venv/lint.ready .venv/measure.ready .venv-oldest/oldest.ready: pyproject.toml scripts/environment.py
	$(PYTHON) scripts/environment.py $(basename $(@F))
	@touch $@
