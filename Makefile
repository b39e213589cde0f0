PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed file takes minutes, so Python compiles and keeps those that it imports.
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all lint docs benchmark benchmark-rejax benchmark-d3rlpy check-devices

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

test-all: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal --slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

benchmark: install
	$(BIN)/python -m benchmarks

.venv-rejax/.installed:
	$(PYTHON) -m venv .venv-rejax
	.venv-rejax/bin/pip install --quiet rejax==0.1.3 gymnax==0.0.9 jax==0.10.2
	touch $@

benchmark-rejax: install .venv-rejax/.installed
	$(BIN)/python -m benchmarks cartpole-small

.venv-d3rlpy/.installed:
	$(PYTHON) -m venv .venv-d3rlpy
	.venv-d3rlpy/bin/pip install --quiet --no-compile d3rlpy==2.8.1 $$(grep '^torch==' constraints.txt)
	touch $@

benchmark-d3rlpy: install .venv-d3rlpy/.installed
	$(BIN)/python -m benchmarks.offline

check-devices: .venv/.peers
	$(BIN)/python -m benchmarks.check_devices
