"""Valid tasks with unusual numbers are learnt, and a random policy can be scored as one."""

import json
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, column, counter, is_ddpg, tiny, weight_hash

CONTROL = pytest.mark.scripts("ppo_control", "ddpg_continuous")
STOCHASTIC = pytest.mark.scripts("ppo_control", "ppo_atari", "sacd_rnn_pomdp")


def task(name, **kwargs):
    return f"--env-id hard_tasks:{name}-v0 --env-kwargs '{json.dumps(kwargs)}'"


def quick(script):
    flags = "--preset fast --device cpu --threads 1 --eval-episodes 40 --gamma 0 --hidden-sizes 32 --learning-rate 0.01"
    return flags + (" --total-timesteps 1200 --learning-starts 200" if is_ddpg(script) else " --total-timesteps 4096")


def reading(script, **kwargs):
    return f"{quick(script)} {task('Reading', continuous=is_ddpg(script), **kwargs)}"


def statistics(folder):
    agent = checkpoint(folder)["agent"]
    state = agent.get("normalizer") or {k.removeprefix("normalizer."): x for k, x in agent["online"].items()}
    return [state[name].tolist() for name in ("mean", "variance", "count")]


@pytest.mark.scripts("ppo_control")
@pytest.mark.parametrize("sign", [1, -1])
def test_an_action_whose_one_bound_shuts_out_zero_is_learnt(script, train, sign):
    assert train(f"{quick(script)} {task('Order', sign=sign)} --total-timesteps 6144")["eval_mean"] > -1


@pytest.mark.scripts("ppo_control")
def test_a_warm_start_moves_into_a_new_bound(script, train):
    train(f"{tiny(script)} {task('Order')} --total-timesteps 1 --run-dir old")
    train(f"{tiny(script)} {task('Order', least=500)} --total-timesteps 1 --init-from old --run-dir new")
    assert [checkpoint(x)["agent"]["online"]["actor.output.bias"].item() for x in ("old", "new")] == [11, 500]


@CONTROL
@pytest.mark.parametrize("kwargs", [{"centre": 1.7e9, "spread": 30}, {"spread": 1e-7}], ids=["clock", "current"])
def test_a_reading_keeps_its_signal_and_a_constant_has_none(script, train, kwargs):
    result = train(f"{reading(script, **kwargs)} --num-envs 3 --run-dir run")
    moved = train("""--evaluate run --env-kwargs '{"setting": 100.1}'""")
    assert result["eval_mean"] > 9.5 and moved["eval_returns"] == result["eval_returns"]
    policy, centre, spread = script.load_policy("run"), kwargs.get("centre", 0), kwargs["spread"]
    assert [np.ravel(policy([centre + x * spread, 100]))[0] > 0 for x in (-0.5, 0.5)] == [False, True]


@CONTROL
def test_a_warm_start_renews_only_the_statistics_that_would_hide_an_input(script, train):
    trained = train(f"{reading(script)} --run-dir old")
    for name, kwargs in {"same": {}, "shifted": {"centre": 500, "setting": 7}, "shrunk": {"spread": 1e-7}}.items():
        result = train(f"{reading(script, **kwargs)} --init-from old --total-timesteps 1 --run-dir {name}")
        assert result["eval_mean"] > 9.3 < trained["eval_mean"]
    assert statistics("same")[0] == pytest.approx(statistics("old")[0], abs=0.005)
    mean, variance, _ = statistics("shifted")
    assert mean == pytest.approx([500, 7], abs=0.1) and variance == pytest.approx([1 / 3, 0], rel=0.15)
    assert train("--resume shifted --total-timesteps 2048")["eval_mean"] > 9.5


@CONTROL
def test_a_warm_start_keeps_the_statistics_of_an_input_that_varies_only_between_episodes(script, train, capsys):
    flags = f"{tiny(script)} {task('SetPoint')} --normalize-obs"
    train(f"{flags} --num-envs 16 --total-timesteps 64 --run-dir old")
    train(f"{flags} --total-timesteps 1 --init-from old --run-dir new")
    assert statistics("new")[1] == pytest.approx(statistics("old")[1], rel=0.1)
    assert "renewed" not in capsys.readouterr().out


@CONTROL
def test_a_renewed_statistic_counts_for_little(script, train):
    train(f"{tiny(script)} {reading(script)} --total-timesteps 4 --run-dir old")
    saved = checkpoint("old")
    (saved["agent"].get("normalizer", {}).get("count", saved["agent"]["online"].get("normalizer.count"))).fill_(10**6)
    torch.save(saved, "old/checkpoint.pt")
    train(f"{tiny(script)} {reading(script, centre=500)} --total-timesteps 1 --init-from old --run-dir new")
    assert statistics("new")[2] <= 5_001


@pytest.mark.scripts("ppo_control")
def test_tiny_rewards_are_scaled_like_any_others(script, train):
    for name, reward in {"plain": 1, "tiny": 2**-40}.items():
        train(f"{counter(script, rewards=[reward, 0, 3 * reward])} --total-timesteps 24 --run-dir {name}")
    assert column("tiny", "progress", "value_loss") == pytest.approx(column("plain", "progress", "value_loss"))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("ppo_control", "--env-id control_tasks:Orders-v0"),
        ("ppo_control", task("Reading", centre=1.7e9)),
        ("ppo_atari", "--env-id control_tasks:Images-v0 --center-frames --convs 4 2 2"),
    ],
    indirect=["script"],
)
def test_each_rollouts_first_minibatch_has_no_kl(script, train, flags):
    """Each rollout is one minibatch here. The high rate soon makes the policy depend on its inputs."""
    flags += " --num-steps 16 --log-frequency 16 --learning-rate 0.1"
    train(f"{tiny(script)} {flags} --total-timesteps 64 --run-dir run")
    (saved := checkpoint("run"))["settings"]["env_id"] = "another"  # so that a warm start takes a new mean frame
    torch.save(saved, "run/checkpoint.pt")
    train(f"{tiny(script)} {flags} --total-timesteps 32 --init-from run --run-dir warm")
    kl = column("run", "progress", "approx_kl") + column("warm", "progress", "approx_kl")
    assert kl == pytest.approx([0] * 6, abs=1e-7)


@STOCHASTIC
def test_a_policy_that_must_be_random_is_scored_by_sampling(script, train):
    """A new policy is nearly even, which gets about -12. Its likeliest action never arrives."""
    flags = f"{tiny(script)} {task('SwitchedCorridor')} --total-timesteps 200 --learning-rate 1e-9 --eval-episodes 20"
    result = train(f"{flags} --eval-sample --run-dir run" + " --td-lambda 0" * hasattr(script.Args, "memory"))
    assert result["train_mean"] == np.mean(column("run", "episodes", "return")[-10:]) > -30
    assert json.loads(Path("run/result.json").read_text()) == result and -20 < result["eval_mean"] < -7
    assert train("--evaluate run")["eval_returns"] == result["eval_returns"]
    likeliest = train("--evaluate run --no-eval-sample --eval-episodes 1")
    assert (likeliest["eval_mean"], likeliest["train_mean"]) == (-100, result["train_mean"])
    policy = script.load_policy("run")
    assert 60 < sum(policy([1], sample=True) for _ in range(200)) < 140
    assert len({policy.reset() or int(policy([1])) for _ in range(20)}) == 1
    assert script.parse_args([]).eval_sample == (script.__name__ == "ppo_atari")


@STOCHASTIC
def test_sampled_evaluations_change_nothing_in_training(script, train):
    for name, flags in {"plain": "", "evaluated": "--eval-frequency 10 --eval-episodes 2 --eval-sample"}.items():
        train(f"{tiny(script)} --total-timesteps 40 --run-dir {name} {flags}")
    assert weight_hash("plain") == weight_hash("evaluated")
    assert checkpoint("plain")["agent"].get("rewards") == checkpoint("evaluated")["agent"].get("rewards")


@pytest.mark.scripts("ppo_control")
def test_the_corridors_best_policy_is_learnt(script, train):
    train(
        f"--preset fast {task('SwitchedCorridor')} --total-timesteps 4096 --threads 1 --eval-episodes 0 --run-dir run"
    )
    policy, env = script.load_policy("run"), gym.make("SwitchedCorridor-v0")
    right = np.mean([policy(env.reset()[0], sample=True) for _ in range(1000)])
    assert 0.52 < right < 0.68


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_a_task_outside_sacs_table_gets_general_settings(script):
    for flags, expected in {"--env-id Acrobot-v1": (0.99, 101_000), "--env-id CartPole-P": (0.9, 11_000)}.items():
        args = script.parse_args(shlex.split(flags))
        assert (args.gamma, args.total_timesteps) == expected
