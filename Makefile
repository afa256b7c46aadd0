PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python -m longspan

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint requirements.lock --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j0 -x '/transformers/models/' .venv/lib  # on all cores, where pip uses one
	touch $@
