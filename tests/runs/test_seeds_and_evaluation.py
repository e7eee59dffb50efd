"""What a seed governs, and how agents are scored."""

import itertools
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import checkpoint, column, counter, is_atari, is_ddpg, odd, tiny, tiny_atari, weight_hash
from toy_envs import Counter


@pytest.mark.parametrize("other_task", [False, True])
def test_one_seed_gives_one_agent_with_or_without_evaluations(script, train, other_task):
    task = tiny(script) + " --preset fast --num-envs 2" * other_task
    if other_task and is_atari(script):
        task = f"{tiny_atari(script)} --env-id ALE/Breakout-v5 --num-envs 2"
        task += """ --env-kwargs '{"max_num_frames_per_episode": 400}'"""
    for name, flags in {
        "plain": "",
        "evaluated": "--eval-frequency 50 --eval-episodes 1",
        "other": "--seed 2",
    }.items():
        train(f"{task} --total-timesteps 120 --run-dir {name} {flags}")
    assert weight_hash("plain") == weight_hash("evaluated") != weight_hash("other")
    assert column("evaluated", "evaluations", "step") == [50, 100]


def test_runs_resumes_and_evaluations_share_no_environment_seed(script, train):
    Counter.seeds.clear()
    for seed in (1, 2):
        train(
            f"{counter(script)} --seed {seed} --num-envs 8 --total-timesteps 16 --eval-episodes 8 --run-dir run{seed}"
        )
    train("--resume run1 --total-timesteps 32")
    assert len(set(Counter.seeds)) == 16 + 16 + 8 == len(Counter.seeds) - 8  # a run's evaluations repeat their seeds


@pytest.mark.parametrize(("episodes", "expected"), [(10, [1] * 5 + [20] * 5), (3, [1, 20, 20])])
def test_parallel_evaluation_does_not_favour_short_episodes(script, train, monkeypatch, episodes, expected):
    lengths, reset = itertools.cycle([1, 20]), Counter.reset

    def alternating(self, *, seed=None, options=None):
        self.length = self.length if seed is None else next(lengths)
        return reset(self, seed=seed)

    monkeypatch.setattr(Counter, "reset", alternating)
    result = train(f"{counter(script)} --num-envs 2 --total-timesteps 2 --eval-episodes {episodes}")
    assert sorted(result["eval_returns"]) == expected
    assert result["eval_mean"] == sum(expected) / episodes


@pytest.mark.parametrize(
    ("longest", "kwargs", "limit"), [(0, {}, 5_001), (60_000, {}, 120_001), (0, {"max_episode_steps": 9}, 9)]
)
def test_evaluations_time_limit_follows_trainings_longest_episode(script, train, spy, longest, kwargs, limit):
    limits = spy(gym.wrappers.TimeLimit, "reset")
    train(f"{counter(script, **kwargs)} --total-timesteps 2 --run-dir run")
    assert {env._max_episode_steps for (env,) in limits} == set(kwargs.values())  # training has only the task's own
    (saved := checkpoint("run"))["counters"]["longest"] = longest
    torch.save(saved, "run/checkpoint.pt")
    for flag in ("--evaluate", "--resume"):
        limits.clear()
        assert train(f"{flag} run --eval-episodes 1")["eval_cut"] == 0
        assert limits[-1][0]._max_episode_steps == limit


@pytest.mark.once
@pytest.mark.parametrize(("length", "steps", "longest"), [(7, 20, 7), (99, 20, 0)])
def test_only_an_episode_that_has_ended_counts_as_the_longest(script, train, length, steps, longest):
    train(f"{counter(script, length=length)} --total-timesteps {steps} --run-dir run")
    assert checkpoint("run")["counters"]["longest"] == longest


def test_cut_episodes_are_counted_and_progress_is_shown(script, train, monkeypatch, capsys):
    environments, tqdm = script.Environments, script.tqdm
    monkeypatch.setattr(script, "Environments", lambda args, cap=0: environments(args, cap // 500))
    monkeypatch.setattr(script, "tqdm", lambda **options: tqdm(**options | {"delay": 1e-9, "mininterval": 0}))
    result = train(f"{counter(script, length=12)} --total-timesteps 2 --eval-episodes 2 --run-dir run")
    err = capsys.readouterr().err
    assert (result["eval_returns"], result["eval_cut"]) == ([10, 10], 2) and "2 episodes were cut at 10" in err
    assert err.count("evaluating") >= 20 and "1/2" in err  # also between the ends of episodes, and without a terminal
    for kwargs in ('{"length": 9}', '{"max_episode_steps": 10}'):  # neither end is evaluation's doing
        assert train(f"--evaluate run --env-kwargs '{kwargs}'")["eval_cut"] == 0


def test_evaluate_repeats_the_final_evaluation_and_changes_nothing(script, train):
    result = train(f"{tiny(script)} --total-timesteps 100 --eval-episodes 6 --run-dir run")
    files = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert train("--evaluate run")["eval_returns"] == result["eval_returns"]
    assert train("--evaluate run --seed 5")["eval_returns"] != result["eval_returns"]
    assert files == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_evaluate_plays_even_if_the_run_skipped_its_evaluation(script, train):
    assert train(f"{counter(script)} --total-timesteps 4 --run-dir run")["eval_mean"] is None
    assert train("--evaluate run")["eval_returns"] == [3] * 10


def test_evaluate_plays_a_variant_of_the_task(script, train):
    train(f"{counter(script)} --total-timesteps 4 --run-dir run")
    longer = counter(script, length=7).split("--env-kwargs")[1]
    assert train(f"--evaluate run --env-kwargs {longer}")["eval_mean"] == 7
    with pytest.raises(script.UsageError, match="--env-kwargs cannot change"):
        train(f"--resume run --env-kwargs {longer}")


def test_evaluates_kwargs_add_to_the_saved_ones(script, train):
    train(f"{counter(script, rewards=[100])} --total-timesteps 4 --run-dir run")
    assert train("""--evaluate run --env-kwargs '{"length": 17}'""")["eval_mean"] == 1700


def test_evaluate_refuses_kwargs_that_change_a_space_or_its_bounds(script, train):
    train(f"{odd(script, 'Base')} --total-timesteps 4 --run-dir run")
    with pytest.raises(script.UsageError, match=r"the observations changed from Box\(-1.0, 1.0.* to Box\(-2.0, 2.0"):
        train("""--evaluate run --env-kwargs '{"reach": 2}'""")
    train(f"{counter(script)} --total-timesteps 4 --run-dir counter")
    with pytest.raises(script.UsageError, match="the observations changed"):
        train("""--evaluate counter --env-kwargs '{"size": 3}'""")
    other = '{"bounds": [[-1], [5]]}' if is_ddpg(script) else '{"first_action": 1}'
    with pytest.raises(script.UsageError, match="the actions changed"):
        train(f"--evaluate counter --env-kwargs '{other}'")
