PYTHON ?= python3
BIN := .venv/bin

.PHONY: pong test

# Trains until the last ten games average 18. More flags: make pong ARGS="--seed 2"
pong: .venv/requirements.installed
	$(BIN)/python algos/speedrun_atari.py --env-id PongNoFrameskip-v4 --target-return 18 $(ARGS)

test: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 $(ARGS)

.venv/%.installed: %.txt requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r $<
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
