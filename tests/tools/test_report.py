"""Reports of runs whose every number is known."""

import csv
import itertools
import json
from pathlib import Path

import aggregate
import imageio.v3 as imageio
import numpy as np
import plots
import pytest
import report


def write_run(folder, returns, evaluation="unfinished", task="CartPole-v1", seed=1, **settings):
    Path(folder).mkdir(parents=True)
    settings |= {"exp_name": "mine", "env_id": task, "seed": seed}
    Path(folder, "config.json").write_text(json.dumps({"settings": settings}))
    rows = "".join(f"{10 * i},{60 * i},{x},10\n" for i, x in enumerate(returns, 1))
    Path(folder, "episodes.csv").write_text(f"step,seconds,return,length\n{rows}" + "99" * (evaluation == "unfinished"))
    if evaluation != "unfinished":
        Path(folder, "result.json").write_text(json.dumps({"steps": 500, "seconds": 90, "eval_mean": evaluation}))


def text(score="evaluation"):
    report.report(Path("runs"), Path("out"), score)
    return Path("out/report.md").read_text(encoding="utf-8")


def test_the_table_has_the_mean_and_deviation_beside_the_published_score():
    for seed, evaluation in enumerate([100, 200, 300]):
        write_run(f"runs/{seed}", [-999, *[10 * seed] * 10], evaluation, seed=seed)
    assert "| CartPole-v1 | 200.0 ± 100.0 (3) | DQN 386 ± 64 at 50k steps [1]<br>QR-DQN 500 ± 0" in text()
    assert "[1] sb3-contrib" in text() and "†" not in text() and "Atari" not in text()
    assert "| CartPole-v1 | 10.0 ± 10.0 (3) |" in text("training")
    assert len(np.unique(imageio.imread("out/CartPole-v1.png").reshape(-1, 4), axis=0)) > 100


def test_unfinished_runs_are_marked_and_never_dropped():
    write_run("runs/a/1", [1, 2], 30)
    write_run("runs/a/2", [10, 30], seed=2)
    write_run("runs/a/3", [], seed=3)
    write_run("runs/b/1", [4, 6], None)
    plan = {f"{x}/{n}": {"name": x, "task": "T", "seed": n} for x, n in [*itertools.product("a", [1, 2, 3, 4]), "b1"]}
    Path("runs/sweep.json").write_text(json.dumps(plan))
    assert "| T | 25.0 ± 7.07 (2 of 4) † | 5.00 (1) ‡ |" in text() and "2 of 5 runs have finished" in text()
    with open("out/runs.csv") as file:
        rows = [(row["status"], row["steps"], row["minutes"]) for row in csv.DictReader(file)]
    assert rows[:2] == [("finished", "500", "1.50"), ("unfinished", "20", "2.00")]
    assert rows[2:4] == [("unfinished", "0", "0.00"), ("not started", "0", "0.00")]


def test_runs_with_other_settings_are_not_averaged_as_seeds():
    write_run("runs/1", [1], 1, gamma=0.9, device="cpu")
    write_run("runs/2", [1], 3, gamma=0.9, device="cuda", seed=2)
    write_run("runs/3", [1], 50, gamma=0.5, device="cpu")
    assert "| mine gamma=0.9 | mine gamma=0.5 |" in text() and "| 2.00 ± 1.41 (2) | 50.0 (1) |" in text()


def test_a_folder_without_runs_is_refused():
    with pytest.raises(SystemExit, match="no run in runs"):
        text()
    assert not Path("out").exists()


def test_games_are_normalised_and_pooled():
    # Normalised: Pong 0 and 1, Breakout 2 and 10. The middle half is 1 and 2.
    games = {"ALE/Pong-v5": [-20.7, 14.6], "BreakoutNoFrameskip-v4": [59.3, 289.7], "CartPole-v1": [500]}
    for task, evaluations in games.items():
        for seed, evaluation in enumerate(evaluations):
            write_run(f"runs/{task}/{seed}", [0, 1], evaluation, task, seed)
    assert "| mine | 1.500 | 1.000 to 5.500 | 2 | 4 |" in text()
    assert Path("out/interquartile_mean.png").exists()


def test_every_game_has_its_human_score():
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    assert sum(aggregate.human_normalised(task, 0) is not None for task in gym.registry if "ALE/" in task) == 57


def test_the_interquartile_mean_trims_a_quarter_rounded_down():
    assert aggregate.interquartile_mean(np.array([100, 1, 2, -50, 3, 4, 10])) == 4


def test_the_bootstrap_redraws_seeds_and_not_games():
    assert aggregate.bootstrap([[0, 0], [1, 1], [3, 3], [9, 9]]) == (2, 2, 2)
    games = [[0.1, 0.5, 0.9], [0.2, 0.4, 3.0]]
    draws = itertools.product(*(itertools.product(runs, repeat=3) for runs in games))
    exact = [np.mean(sorted(first + second)[1:-1]) for first, second in draws]
    assert aggregate.bootstrap(games) == pytest.approx((0.5, *np.percentile(exact, [2.5, 97.5])), abs=0.03)


def test_a_band_covers_only_what_every_seed_reached():
    points, values = plots.band([(np.array([0, 10]), np.array([0, 10])), (np.array([2, 50]), np.array([7, 7]))])
    assert (points[0], points[-1]) == (2, 10) and values[:, [0, -1]].tolist() == [[2, 10], [7, 7]]
    assert plots.smoothed(np.arange(12.0))[[0, 1, 11]].tolist() == [0, 0.5, 6.5]
