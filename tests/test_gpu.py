"""The checks that need a real CUDA device."""

import json

import pytest
from helpers import TINY, TINY_ATARI, column, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("extra", ["", "--compile"])
@pytest.mark.parametrize(
    "flags", [TINY, TINY_ATARI, f"{TINY_ATARI} --muon --center-frames"], ids=["vector", "atari", "muon"]
)
def test_graphs_match_eager(train, flags, extra):
    flags += " --device cuda --total-timesteps 200 --log-frequency 40 --end-e 1 --anneal-lr"
    flags += " --learning-rate 1e-3 --target-network-frequency 50"
    train(f"{flags} --run-dir eager")
    train(f"{flags} --run-dir graphs --cuda-graphs {extra}")
    assert column("graphs", "progress", "td_loss") == pytest.approx(column("eager", "progress", "td_loss"), rel=1e-2)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda --cuda-graphs"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_across_devices(train, interrupted, first, second):
    interrupted(f"{TINY} --device {first} --total-timesteps 200 --run-dir run", 100)
    assert train(f"--resume run --device {second}")["updates"] == 50


def test_a_cuda_checkpoint_evaluates_without_a_gpu(script, train):
    train(f"{TINY} --device cuda --cuda-graphs --total-timesteps 100 --run-dir run")
    out, _ = start(script, ["--evaluate", "run"], env={"CUDA_VISIBLE_DEVICES": ""}).communicate()
    assert len(json.loads(out)["eval_returns"]) == 10
