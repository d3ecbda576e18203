PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint bench

# `make demo DATA=folder` trains on a folder of IDX files instead of scikit-learn's digits.
demo: $(VENV)/has-sklearn
	$(VENV)/bin/python examples/demo.py $(if $(DATA),"$(DATA)")

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/has-bench
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# Installs the checkout with one of its extras.
$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
