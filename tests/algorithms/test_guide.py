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
from edits import blocks, edited, recipe
from helpers import CPU, ROOT, column, run_main
from toolkit.scripts import import_script
from torch import tensor


def make_copy(title):
    """Follows a section of the guide up to its last commands, whose words it returns."""
    copy, commands = blocks(title, "sh")
    for name in ("algos", "benchmark_scripts"):
        Path(name).symlink_to(ROOT / name)
    subprocess.run(words := shlex.split(copy), check=True)
    Path(words[2]).write_text(edited(Path(words[1]).stem, recipe(title)))
    return [shlex.split(line) for line in commands.splitlines()]


def follow_recipe(title, more=""):
    """The edited copy, as a module, and the result of its command."""
    ((_, name, *flags),) = make_copy(title)
    script, more = import_script(Path(name).resolve()), f"{more} --device cpu --threads 1 --run-dir run"
    return script, script.train(script.parse_args([*flags, *more.split()]))


BRIEFLY = "--total-timesteps 1280 --eval-episodes 1"


@pytest.mark.long
@pytest.mark.parametrize("title", ["Munchausen", "IQN"])
def test_the_guides_variant_learns_cartpole(title):
    assert follow_recipe(title)[1]["eval_mean"] > 120  # random play lasts about 22 steps


def test_the_guide_takes_td3_from_a_copy_through_smoke_and_a_sweep_to_a_report():
    make, sweep, report = make_copy("TD3")
    more = [
        "-f",
        ROOT / "Makefile",
        "-o",
        ".venv/requirements.installed",
        f"BIN={Path(sys.executable).parent}",
        "ARGS=",
    ]
    printed = subprocess.check_output([*make, *more], text=True)
    assert "td3.py, checked as ddpg_continuous.py" in printed and "14 passed, 0 failed, 0 skipped" in printed
    shorter = blocks("TD3", "toml")[0].replace("[1, 2, 3, 4, 5]", "[1]").replace("--eval-episodes 100", BRIEFLY)
    Path("td3.toml").write_text(shorter)
    for _, program, *flags in (sweep, report):
        run_main(program, *flags)
    page = Path("runs/td3_report/report.md").read_text()
    assert "2 of 2 runs have finished" in page and "| DDPG | TD3 |" in page
    assert Path("runs/td3_report/Pendulum-v1_qf1_values.pdf").exists()


def test_the_guides_td3_takes_the_lower_critic_at_a_clipped_noisy_action(monkeypatch):
    make_copy("TD3")
    td3 = import_script(Path("td3.py").resolve())
    agent, zeros = td3.Agent(td3.Args(gamma=0.5), 1, 1, CPU), torch.zeros(3, 1)
    agent.target.mu = lambda obs: tensor([[0.0], [0], [0.9]])
    agent.target.both = lambda obs, action: (action[:, 0], -2 * action[:, 0])
    agent.online.both = lambda obs, action: (torch.zeros(3), torch.ones(3))
    monkeypatch.setattr(torch, "randn_like", lambda _: tensor([[-1.0], [9], [1]]))  # so the actions are -0.2, 0.5 and 1
    loss, _ = agent.loss(td3.Batch(zeros, zeros, torch.ones(3), zeros, torch.zeros(3)))
    assert loss.item() == pytest.approx(sum(y**2 + (1 - y) ** 2 for y in (0.9, 0.5, 0)) / 3)


def test_the_guides_munchausen_dqn_has_the_papers_target():
    script, result = follow_recipe("Munchausen", BRIEFLY)
    assert result["updates"] > 0
    agent = script.Agent(script.Args(tau=0.5), [1, 1], 2, CPU)
    agent.online, agent.target = (lambda obs: 0 * obs), (lambda obs: obs)  # so the errors are the targets
    q, next_q = tensor([[1.0, 1], [0, 9]]), tensor([[2.0, 2], [5, 5]])
    targets = agent.loss(script.Batch(q, tensor([0, 0]), tensor([1.0, 1.0]), next_q, tensor([0.5, 0.0])))[1]["td_error"]
    assert targets.tolist() == pytest.approx([1 - 0.45 * math.log(2) + 0.5 * (2 + 0.5 * math.log(2)), 1 - 0.9])


def test_the_guides_iqn_finds_quantiles_and_logs_its_new_number():
    script, _ = follow_recipe("IQN", BRIEFLY)
    assert any(x > 0 for x in column("run", "progress", "spread"))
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
    found = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs/your-own-environment.md").read_text(), re.DOTALL)
    for name in ("algos", "docs"):
        Path(name).symlink_to(ROOT / name)
    subprocess.run(shlex.split(found[0].splitlines()[0]), check=True)
    return [shlex.split(line)[1:] for line in found[block].splitlines() if line.startswith("python")]


@pytest.mark.long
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
