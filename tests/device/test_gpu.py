"""The checks that need a real CUDA device."""

import json

import pytest
from helpers import column, is_dqn, main_loss, start, tiny, tiny_atari

pytestmark = pytest.mark.gpu


@pytest.mark.scripts("ddpg_continuous", "sacd_rnn_pomdp")
@pytest.mark.parametrize("extra", ["", "--compile"])
@pytest.mark.parametrize("preset", ["reference", "fast"])
def test_graphs_match_eager_outside_atari(script, train, preset, extra):
    flags = f"{tiny(script)} --preset {preset} --device cuda --total-timesteps 200 --log-frequency 40"
    train(f"{flags} --run-dir eager")
    train(f"{flags} --run-dir graphs --cuda-graphs {extra}")
    graphs, eager = (column(name, "progress", main_loss(script)) for name in ("graphs", "eager"))
    assert graphs == pytest.approx(eager, rel=1e-2)


@pytest.mark.atari
@pytest.mark.parametrize("extra", ["", "--compile"])
@pytest.mark.parametrize(
    ("task", "variant"), [(tiny, ""), (tiny_atari, ""), (tiny_atari, "--layer-norm --center-frames")]
)
def test_graphs_match_eager(script, train, task, variant, extra):
    flags = f"{task(script)} {variant} --device cuda --total-timesteps 200 --log-frequency 40"
    flags += " --anneal-lr --learning-rate 1e-3" + " --end-e 1 --target-network-frequency 50" * is_dqn(script)
    flags += " --prioritized" * bool(variant and hasattr(script, "PrioritizedReplay"))
    train(f"{flags} --run-dir eager")
    train(f"{flags} --run-dir graphs --cuda-graphs {extra}")
    graphs, eager = (column(name, "progress", main_loss(script)) for name in ("graphs", "eager"))
    assert graphs == pytest.approx(eager, rel=1e-2)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda --cuda-graphs"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_across_devices(script, train, interrupted, first, second):
    interrupted(f"{tiny(script)} --device {first} --total-timesteps 200 --run-dir run", 100)
    assert train(f"--resume run --device {second}")["updates"] == 50


def test_a_cuda_checkpoint_evaluates_without_a_gpu(script, train):
    train(f"{tiny(script)} --device cuda --cuda-graphs --total-timesteps 100 --run-dir run")
    out, _ = start(script, ["--evaluate", "run"], env={"CUDA_VISIBLE_DEVICES": ""}).communicate()
    assert len(json.loads(out)["eval_returns"]) == 10


@pytest.mark.scripts("speedrun_atari")
def test_the_speedruns_graphs_match_eager(script, train):
    flags = f"{tiny_atari(script)} --device cuda --total-timesteps 200 --log-frequency 40 --end-e 1"
    train(f"{flags} --run-dir eager")
    train(f"{flags} --run-dir graphs --cuda-graphs")
    graphs, eager = (column(name, "progress", "td_loss") for name in ("graphs", "eager"))
    assert graphs == pytest.approx(eager, rel=1e-2)
