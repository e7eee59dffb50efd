"""The guides, followed as they are written."""

import json
import math
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import CPU, ROOT, column
from toolkit.experiment import import_script
from torch import tensor


def follow_recipe(title):
    """The edited copy that a section of the guide makes, as a module, and the result of its command."""
    (section,) = [x for x in (ROOT / "docs/copy-and-modify.md").read_text().split("\n## ") if x.startswith(title)]
    copy, command = re.findall(r"```sh\n(.*?)\n```", section, re.DOTALL)
    Path("algos").symlink_to(ROOT / "algos")
    subprocess.run(shlex.split(copy), check=True)
    _, name, *flags = shlex.split(command)
    source = Path(name).read_text()
    for block in re.findall(r"```diff\n(.*?)\n```", section, re.DOTALL):
        old, new = ("\n".join(line[1:] for line in block.splitlines() if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source)
    script = import_script(Path(name).resolve())
    return script, script.train(script.parse_args([*flags, "--device", "cpu", "--threads", "1", "--run-dir", "run"]))


def test_the_guide_makes_a_munchausen_dqn_that_learns():
    script, result = follow_recipe("Munchausen")
    assert result["eval_mean"] > 120  # random play lasts about 22 steps
    agent = script.Agent(script.Args(tau=0.5), [1, 1], 2, CPU)
    agent.online, agent.target = (lambda obs: 0 * obs), (lambda obs: obs)  # so the errors are the targets
    q, next_q = tensor([[1.0, 1], [0, 9]]), tensor([[2.0, 2], [5, 5]])
    targets = agent.loss(script.Batch(q, tensor([0, 0]), tensor([1.0, 1.0]), next_q, tensor([0.5, 0.0])))[1]["td_error"]
    assert targets.tolist() == pytest.approx([1 - 0.45 * math.log(2) + 0.5 * (2 + 0.5 * math.log(2)), 1 - 0.9])


def test_the_guide_makes_an_iqn_that_learns_and_logs_its_new_number():
    script, result = follow_recipe("IQN")
    assert result["eval_mean"] > 120 and any(x > 0 for x in column("run", "progress", "spread"))
    agent, obs = (
        script.Agent(script.Args(hidden_sizes=(32,), kappa=0, learning_rate=3e-3), [1, 8], 2, CPU),
        torch.ones(16, 1, 8),
    )
    for _ in range(500):  # one step, whose reward is uniform between 0 and 1: the quantile at a level is that level
        agent.update(script.Batch(obs, torch.zeros(16, dtype=torch.long), torch.rand(16), obs, torch.zeros(16)))
    assert agent.online(obs[:1], tensor([[0.2, 0.5, 0.8]]))[0, 0].tolist() == pytest.approx([0.2, 0.5, 0.8], abs=0.1)
    frames = torch.zeros(3, 4, 84, 84, dtype=torch.uint8)
    assert script.QuantileNetwork(script.Args(dueling=True), frames.shape[1:], 6)(frames).shape == (3, 6, 32)


def test_the_guide_shapes_the_reward_that_is_learnt_from_and_reports_the_true_score():
    _, result = follow_recipe("Shaping")
    assert column("run", "episodes", "return") == [-length for length in column("run", "episodes", "length")]
    assert all(score == round(score) for score in result["eval_returns"])
    assert result["eval_mean"] > -170  # an agent that never arrives gets -200


def own_environment_commands(block):
    """Runs the `cp` of the guide to one's own environment, and returns the words of each command in a block."""
    blocks = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs/your-own-environment.md").read_text(), re.DOTALL)
    for name in ("algos", "docs"):
        Path(name).symlink_to(ROOT / name)
    subprocess.run(shlex.split(blocks[0].splitlines()[0]), check=True)
    return [shlex.split(line)[1:] for line in blocks[block].splitlines() if line.startswith("python")]


def test_the_guides_trader_beats_doing_nothing_and_acting_at_random():
    for command in own_environment_commands(0):
        done = subprocess.run([sys.executable, *command, "--threads", "1"], capture_output=True, check=True)
    returns = json.loads(done.stdout)["eval_returns"]
    env = gym.wrappers.TimeLimit(runpy.run_path("trader.py", run_name="trader")["Trader"](), 100)
    env.action_space.seed(0)

    def baseline(policy):
        total = 0
        for seed in range(100):
            env.reset(seed=seed)
            total += sum(env.step(policy())[1] for _ in range(100))
        return total / 100

    assert baseline(env.action_space.sample) < baseline(lambda: [0]) == 0
    assert len(returns) == 100 and sum(returns) / 100 > 20


@pytest.mark.scripts("dqn_atari", "qrdqn_atari", "ppo_atari", "sacd_rnn_pomdp")
def test_the_guides_discrete_trader_runs(script, train):
    ((_, *flags),) = own_environment_commands(1)
    if script.__name__ == "sacd_rnn_pomdp":
        flags[flags.index("classic")] = "fast"
    result = train(f"{shlex.join(flags)} --total-timesteps 1700 --threads 1 --eval-episodes 1")
    assert result["updates"] > 0 and math.isfinite(result["eval_mean"])
