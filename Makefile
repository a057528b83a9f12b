PYTHON ?= python3.15
VENV ?= .venv
ARGS ?=

BIN = $(VENV)/bin
# One thread for each worker, or they fight over the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile

.PHONY: run test lint install

# Train the paper's recogniser: on demo voices, or with ARGS=data.path=CORPUS on speech.
run: install
	$(BIN)/python -m gender_torch.train $(ARGS)

test: install
	$(PYTEST) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[test]'
	touch $@
