# Each target sets up .venv on top of the torch that $(PYTHON) has, or installs one if it has none.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/bench.ready
	$(BIN)/hotops bench resnet50

test: .venv/test.ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: .venv/lint.ready
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -c "from importlinter.cli import lint_imports_command as run; run()"

.venv/%.ready: pyproject.toml scripts/environment.py
	$(PYTHON) scripts/environment.py $*
	@touch $@
