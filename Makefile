PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: quickstart test setup-test

quickstart: $(VENV)/.requirements
	$(BIN)/python train.py configs/quickstart.py

test: setup-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

setup-test: $(VENV)/.requirements-test

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@
