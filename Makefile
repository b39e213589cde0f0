PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint benchmark check-devices

install: .venv/.installed

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.peers: .venv/.core
	$(PIP) --editable '.[atari,peers]'
	touch $@

.venv/.installed: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@

demo: .venv/.core
	$(BIN)/lightning-rl fit --config dqn/cartpole

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks

check-devices: .venv/.peers
	$(BIN)/python -m benchmarks.check_devices
