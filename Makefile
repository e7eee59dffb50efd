PYTHON ?= python3
BIN := .venv/bin

.PHONY: pong smoke test-long gpu gpu-tests gpu-speed gpu-learning gpu-compiled test
.NOTPARALLEL:
MAKEFLAGS += --keep-going

# Learns Pong with sticky actions, then plays 20 games. More flags: make pong ARGS="--seed 2"
pong: .venv/requirements.installed
	$(BIN)/python algos/speedrun_atari.py --env-id ALE/Pong-v5 $(ARGS)

# Checks that a copy still learns: make smoke SCRIPT=my.py ARGS="--seed 2". Without SCRIPT, it checks those in algos/.
smoke: .venv/requirements.installed
	@$(BIN)/python benchmark_scripts/smoke.py $${SCRIPT:+"$$SCRIPT"} $(ARGS)

# Tests, times and trains on a CUDA card. DEVICE=cpu rehearses the same commands at a tiny size.
# RESULTS=benchmark_scripts/results replaces the committed figures.
DEVICE := cuda
GPU_TESTS := test_
ifeq ($(DEVICE),cpu)
RESULTS := runs/rehearsal
RUNS := $(RESULTS)
SPEED_SIZE := --steps 32 --rounds 1
LEARNING_SIZE := --minutes 0.05
else
RESULTS := runs/results
RUNS := runs/learning
SPEED_SIZE := --steps 4096 --minutes 6.5
LEARNING_SIZE := --minutes 6
endif

gpu: gpu-tests gpu-speed gpu-learning gpu-compiled

gpu-tests: .venv/requirements-gpu.installed
	$(BIN)/python -m pytest tests/device/test_gpu.py -k '($(GPU_TESTS)) and not compiled' --device $(DEVICE) --out $(RESULTS)/gpu_tests.csv

gpu-speed: .venv/requirements-gpu.installed
	$(BIN)/python benchmark_scripts/reproduce/speed.py throughput --presets reference --no-extras $(SPEED_SIZE) --device $(DEVICE) --out $(RESULTS)

gpu-learning: .venv/requirements-gpu.installed
	$(BIN)/python benchmark_scripts/reproduce/learning.py $(LEARNING_SIZE) --device $(DEVICE) --runs $(RUNS) --out $(RESULTS)

gpu-compiled: .venv/requirements-gpu.installed
	$(BIN)/python -m pytest tests/device/test_gpu.py -k '($(GPU_TESTS)) and compiled' --device $(DEVICE) --out $(RESULTS)/gpu_compiled.csv

test: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# The benchmarks that `make test` leaves out: learning real tasks, the results' commands, all of `make gpu`'s rehearsal.
test-long: .venv/requirements-dev.installed
	$(BIN)/pytest -n 2 --dist worksteal -m long $(ARGS)

.venv/%.installed: %.txt requirements.txt requirements-gpu.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r $<
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
