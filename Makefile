PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -q
# The oldest transformers for the dense families, and for the sparse ones.
OLDEST := 5.16.0 5.26.0

.PHONY: demo test test-slow test-wide lint

demo: .venv/installed
	$(BIN)/python -m longspan

test: .venv/installed
	$(PYTEST) -m "not slow"

test-slow: .venv/installed
	$(PYTEST) -m "slow and not wide"

test-wide: .venv/installed $(OLDEST:%=.venv/transformers-%)
	$(PYTEST) -m wide
	for release in $(OLDEST); do \
		PYTHONPATH=.venv/transformers-$$release $(PYTEST) -p no:huggingface_hub tests/integrations/transformers \
			-m "not slow" -k "not compile and not example" || exit; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j0 -x '/transformers/models/' .venv/lib  # or every test process would do it
	touch $@

.venv/transformers-%: | .venv/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ transformers==$*
