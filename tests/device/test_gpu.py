"""The checks for a CUDA device. `make gpu` runs them."""

import json
import mmap
import shlex
import warnings
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, SCRIPTS, checkpoint, column, is_dqn, is_speedrun, main_loss, off_policy, start, started
from toolkit import phases
from torch.nn.utils import parameters_to_vector
from variants import CASES, VARIANTS, flags

pytestmark = [pytest.mark.gpu, pytest.mark.scripts(*SCRIPTS)]
every_variant = pytest.mark.parametrize(("script", "variant"), CASES, indirect=["script"])


@pytest.fixture
def compare(script, train, spy, monkeypatch):
    """Trains without graphs and with them, and holds the losses and the weights to a share of their movement."""
    starts, make_agent = [], script.make_agent

    def note_start(args, envs):
        agent = make_agent(args, envs)
        starts.append({name: x.detach().cpu() for name, x in agent.online.named_parameters()})
        return agent

    monkeypatch.setattr(script, "make_agent", note_start)

    def run(common, extra="", tolerance=1e-3):
        replays = spy(torch.cuda.CUDAGraph, "replay")
        updates = train(f"{common} --run-dir eager")["updates"]
        assert not replays and train(f"{common} --cuda-graphs {extra} --run-dir graphs")["updates"] == updates
        assert len({graph for (graph,) in replays}) >= 2  # acting and learning
        graphs, eager = (column(name, "progress", main_loss(script)) for name in ("graphs", "eager"))
        assert graphs == pytest.approx(eager, rel=tolerance)
        start, eager, graphs = (
            torch.cat([weights[name].flatten() for name in starts[0]])
            for weights in (starts[0], *(checkpoint(run)["agent"]["online"] for run in ("eager", "graphs")))
        )
        assert (graphs - eager).norm() < tolerance * (eager - start).norm()

    return run


@every_variant
def test_graphs_equal_eager(script, variant, compare):
    compare(flags(script, variant))


def test_the_same_seed_gives_the_same_weights_and_no_warning(script, train):
    variant = "extras" if "extras" in VARIANTS[script.__name__] else "plain"
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name in ("first", "second"):
            train(f"{flags(script, variant)} --cuda-graphs --run-dir {name}")
    torch.testing.assert_close(*(checkpoint(x)["agent"]["online"] for x in ("first", "second")), rtol=0, atol=0)
    assert torch.backends.cudnn.deterministic and not [x for x in caught if "capturable" in str(x.message)]


def test_fp32_convolutions_are_not_tf32(script):
    """TF32 keeps 10 bits of each factor, which would be off by about 3e-4."""
    args = script.parse_args(shlex.split(f"{flags(script)} --precision fp32"))
    script.make_agent(args, script.Environments(args))
    x, kernel = torch.randn(32, 64, 20, 20), torch.randn(64, 64, 3, 3)
    exact, found = torch.conv2d(x.double(), kernel.double()), torch.conv2d(x.to("cuda"), kernel.to("cuda")).cpu()
    assert (found - exact).norm() < 2e-5 * exact.norm() and not torch.backends.cudnn.allow_tf32


@pytest.mark.scripts("qrdqn_atari")
def test_graphs_equal_eager_in_bf16(script, compare):
    compare(f"{flags(script, 'extras')} --precision bf16", tolerance=1e-2)


def test_a_buffer_in_main_memory_works_with_graphs(script, compare, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
    assert script.buffer_device(0, torch.device("cuda"), "") == CPU
    compare(flags(script) + " --prioritized" * hasattr(script.Args, "prioritized"))


@pytest.fixture
def captured(script, train, monkeypatch, spy):
    """The agent of a run with graphs, and `update()`, which replays the run's last graph for learning."""
    found, graphed = SimpleNamespace(), script.graphed

    def keep(function, agent, device):
        replay = graphed(function, agent, device)
        if getattr(function, "func", function).__name__ != ("learn" if off_policy(script) else "update"):
            return replay
        return lambda *inputs: vars(found).update(agent=agent, learn=replay, inputs=inputs) or replay(*inputs)

    def update():
        replays.clear()
        inputs = found.inputs
        if not off_policy(script):  # PPO's graph is handed its minibatch
            inputs = [inputs[0]._replace(obs=inputs[0].obs * torch.rand((), device="cuda"))]
        (metrics,) = found.learn(*inputs) if hasattr(script.Args, "gradient_steps") else [found.learn(*inputs)]
        assert len(replays) == 1
        return {name: x.mean().item() for name, x in metrics.items()}

    monkeypatch.setattr(script, "graphed", keep)
    replays = spy(torch.cuda.CUDAGraph, "replay")
    uniform = " --priority-alpha 0" * is_speedrun(script)  # so that a seed gives the same batch again
    train(f"{flags(script)} --cuda-graphs --learning-rate 1e-30{uniform}")
    return found.agent, update


def test_successive_batches_differ(script, captured):
    _, update = captured
    torch.manual_seed(1)
    losses = [update()[main_loss(script)] for _ in range(6)]
    torch.manual_seed(1)
    assert len(set(losses)) >= 3 and update()[main_loss(script)] == pytest.approx(losses[0])  # so the weights stood


@pytest.mark.scripts(*(name for name in SCRIPTS if name != "ddpg_continuous"))  # its rate is constant
def test_a_changed_learning_rate_takes_effect(captured):
    (agent, update), moves = captured, []
    for rate in (0, 0.01, 0):
        before = parameters_to_vector(x.contiguous() for x in agent.online.parameters())
        agent.optimizer.param_groups[0]["lr"].fill_(rate)
        update()
        moves.append((parameters_to_vector(x.contiguous() for x in agent.online.parameters()) - before).abs().max())
    assert moves[0] == moves[2] == 0 and 0.001 < moves[1] < 0.1


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_a_changed_temperature_takes_effect(captured):
    (agent, update), logs = captured, []
    for alpha in (1.0, 3.0):
        agent.online.log_alpha.data.fill_(alpha).log_()
        torch.manual_seed(1)
        logs.append(update())
    assert logs[0]["actor_loss"] - logs[1]["actor_loss"] == pytest.approx(2 * logs[0]["entropy"], rel=1e-3)


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_training_and_evaluation_share_a_graph_but_not_a_memory(script, captured):
    agent = captured[0]
    players, states = [started(script, agent.args, [seed]) for seed in (1, 2)], [(None, None)] * 2
    for i in [0, 1] * 8:
        players[i].step(np.array([i]))
        rows = {name: torch.as_tensor(x, device="cuda") for name, x in players[i].obs.items()}
        graph, eager = agent.act(rows, states[i][0]), script.Agent.act(agent, rows, states[i][1])
        assert (graph[1][0] - eager[1][0]).abs().max() < 1e-5
        states[i] = graph[1], eager[1]


@pytest.mark.scripts(*(name for name in SCRIPTS if not name.startswith("ppo")))  # PPO's environments wait
@pytest.mark.parametrize("graphs", ["--no-cuda-graphs", "--cuda-graphs"])
def test_the_environments_step_without_waiting_for_the_update(script, train, monkeypatch, graphs):
    waits = defaultdict(list)

    def counted(owner, name):
        method = getattr(owner, name)

        def call(*inputs):
            waits[name].append(sum("synchronizing" in str(warning.message) for warning in caught))
            return method(*inputs)

        monkeypatch.setattr(owner, name, call)

    counted(script.Run, "next_steps")
    counted(script.Environments, step := "recv" if is_speedrun(script) else "step")
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train(f"{flags(script)} {graphs}" + " --prioritized" * hasattr(script.Args, "prioritized"))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert waits["next_steps"][-8:] == waits[step][-8:] and len(set(waits[step][-8:])) == 8  # acting does wait


@pytest.mark.once
@pytest.mark.parametrize("graphs", ["--no-cuda-graphs", "--cuda-graphs"])
def test_the_gpus_time_counts_as_learning_though_the_host_does_not_wait(script, monkeypatch, graphs):
    record_update = script.Run.record_update
    monkeypatch.setattr(script.Run, "record_update", lambda *x: torch.cuda._sleep(10**8) or record_update(*x))
    assert phases.measure(script, shlex.split(f"{flags(script)} {graphs}"))["learn"] > 80


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_across_devices(script, train, interrupted, first, second):
    machine = {"cuda": "--device cuda --cuda-graphs", "cpu": "--device cpu --no-cuda-graphs"}
    interrupted(f"{flags(script)} {machine[first]} --run-dir run", 30)
    half = checkpoint("run")
    result = train(f"--resume run {machine[second]}")
    steps = [state["step"].item() for state in checkpoint("run")["agent"]["optimizer"]["state"].values()]
    assert result["steps"] == 60 and max(steps) == result["updates"] == (24 if hasattr(script, "Rollout") else 15)
    assert 0 < half["counters"]["updates"] < result["updates"]


@pytest.mark.scripts("qrdqn_atari")
def test_a_replay_is_saved_without_a_whole_copy_in_main_memory(script):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    replay, seen = torch.ones(384, 2**20, dtype=torch.uint8, device="cuda"), []
    before = resident()
    torch.save(script.pieces(replay), SimpleNamespace(write=lambda x: seen.append((len(x), resident())), flush=list))
    sizes, memory = zip(*seen, strict=True)
    assert sum(sizes) > replay.nbytes and max(memory) - before < replay.nbytes / 2


@pytest.mark.once
def test_a_cuda_checkpoint_evaluates_where_there_is_no_gpu(script, train):
    train(f"{flags(script)} --cuda-graphs --run-dir run")
    out, err = start(script, ["--evaluate", "run"], env={"CUDA_VISIBLE_DEVICES": ""}).communicate()
    assert len(json.loads(out or "{}").get("eval_returns", [])) == script.Args.eval_episodes, err


def test_compiled_graphs_equal_eager(script, compare):
    random_play = " --end-e 1" * is_dqn(script)  # rounding must not change an action
    compare(flags(script) + random_play, "--compile", tolerance=3e-2)
