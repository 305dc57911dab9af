# Each target first creates the environment, if it is missing or older than setup.py.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test lint

# Learn English spelling to phonemes, score it, and export it. Flags: make demo ARGS="--epochs 1"
demo: $(VENV)/installed-examples
	KERAS_BACKEND=tensorflow $(BIN)/python examples/pronounce.py --decoder-layers 1 $(ARGS)

# The tests that are quick and need no download. .ci/run has the rest.
# Their tensors are tiny, so more than one thread for each process would only cost time.
test: $(VENV)/installed-test
	KERAS_BACKEND=tensorflow TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 \
		$(BIN)/python -m pytest -n 2 --dist worksteal \
		-m "not slow and not download" $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name ends in the extra of setup.py that it stands for.
$(VENV)/installed-%: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
