"""What a seed governs, and how agents are scored."""

import itertools
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import column, counter, is_atari, tiny, tiny_atari, weight_hash
from toy_envs import Counter


@pytest.mark.parametrize("other_task", [False, True])
def test_one_seed_gives_one_agent_with_or_without_evaluations(script, train, other_task):
    task = tiny(script) + " --preset fast --num-envs 2" * other_task
    if other_task and is_atari(script):
        task = f"{tiny_atari(script)} --env-id ALE/Breakout-v5 --num-envs 2"
        task += """ --env-kwargs '{"max_num_frames_per_episode": 400}'"""
    for name, flags in {
        "plain": "",
        "evaluated": "--eval-frequency 100 --eval-episodes 1",
        "other": "--seed 2",
    }.items():
        train(f"{task} --total-timesteps 240 --run-dir {name} {flags}")
    assert weight_hash("plain") == weight_hash("evaluated") != weight_hash("other")
    assert column("evaluated", "evaluations", "step") == [100, 200]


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


@pytest.mark.parametrize(("kwargs", "limit"), [({}, 100_000), ({"max_episode_steps": 200_000}, 200_000)])
def test_evaluation_has_a_time_limit_even_if_the_task_has_none(script, train, spy, kwargs, limit):
    limits = spy(gym.wrappers.TimeLimit, "reset")
    train(f"{counter(script, **kwargs)} --total-timesteps 2 --eval-episodes 1")
    assert limits[-1][0]._max_episode_steps == limit
    assert len({id(wrapper) for (wrapper,) in limits}) == 1 + bool(kwargs)  # training has only the task's own


def test_evaluate_repeats_the_final_evaluation_and_changes_nothing(script, train):
    result = train(f"{tiny(script)} --total-timesteps 400 --eval-episodes 6 --run-dir run")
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
