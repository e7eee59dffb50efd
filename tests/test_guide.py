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
from helpers import ROOT
from torch import tensor


def test_the_guide_makes_a_munchausen_dqn_that_learns():
    guide = (ROOT / "docs/copy-and-modify.md").read_text()
    copy, command = re.findall(r"```sh\n(.*?)\n```", guide, re.DOTALL)
    Path("algos").symlink_to(ROOT / "algos")
    subprocess.run(shlex.split(copy), check=True)
    _, name, *flags = shlex.split(command)
    source = Path(name).read_text()
    for block in re.findall(r"```diff\n(.*?)\n```", guide, re.DOTALL):
        old, new = ("\n".join(line[1:] for line in block.splitlines() if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source)

    script = runpy.run_path(name)
    batch = script["Batch"](None, tensor([0, 0]), tensor([1.0, 1.0]), None, tensor([0.5, 0.0]))
    targets = script["munchausen_targets"](batch, tensor([[1.0, 1], [0, 9]]), tensor([[2.0, 2], [5, 5]]), 0.5, 0.9)
    assert targets.tolist() == pytest.approx([1 - 0.45 * math.log(2) + 0.5 * (2 + 0.5 * math.log(2)), 1 - 0.9])
    result = script["train"](script["parse_args"]([*flags, "--device", "cpu", "--threads", "1"]))
    assert result["eval_mean"] > 120  # random play lasts about 22 steps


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
    env = gym.wrappers.TimeLimit(runpy.run_path("trader.py")["Trader"](), 100)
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
    (flags,) = [flags for program, *flags in own_environment_commands(1) if Path(program).stem == script.__name__]
    result = train(f"{shlex.join(flags)} --total-timesteps 1700 --threads 1 --eval-episodes 1")
    assert result["updates"] > 0 and math.isfinite(result["eval_mean"])
