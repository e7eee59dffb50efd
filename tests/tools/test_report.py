"""Reports of runs whose every number is known."""

import cProfile
import csv
import itertools
import json
import math
import pstats
import re
import shutil
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
import report
from matplotlib.colors import to_rgb
from toolkit import aggregate, plots, run_folders


def write_run(folder, returns, evaluation="unfinished", task="CartPole-v1", seed=1, **settings):
    Path(folder).mkdir(parents=True)
    settings = {"exp_name": "mine", "env_id": task, "seed": seed} | settings
    Path(folder, "config.json").write_text(json.dumps({"settings": settings}))
    rows = "".join(f"{10 * i},{60 * i},{x},10\n" for i, x in enumerate(returns, 1))
    Path(folder, "episodes.csv").write_text(f"step,seconds,return,length\n{rows}" + "99" * (evaluation == "unfinished"))
    if evaluation != "unfinished":
        Path(folder, "result.json").write_text(json.dumps({"steps": 500, "seconds": 90, "eval_mean": evaluation}))


def text(score="evaluation", metrics=()):
    report.report(Path("runs"), Path("out"), score, metrics)
    return Path("out/report.md").read_text(encoding="utf-8")


def csv_rows():
    with open("out/runs.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def figures(spy):
    return spy(plots, "save")


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "curves", lambda *_: None)
    monkeypatch.setattr(plots, "intervals", lambda *_: None)


def test_the_table_has_the_mean_and_deviation_beside_the_published_score():
    for seed, evaluation in enumerate([100, 200, 300]):
        write_run(f"runs/{seed}", [-999, *[10 * seed] * 10], evaluation, seed=seed)
    assert "| CartPole-v1 | 200.0 ± 100.0 (3) | DQN 386 ± 64 at 50k steps [1]<br>QR-DQN 500 ± 0" in text()
    assert "[1] sb3-contrib" in text() and "†" not in text() and "Atari" not in text()
    assert "| CartPole-v1 | 10.0 ± 10.0 (3) |" in text("training")
    assert len(np.unique(imageio.imread("out/CartPole-v1.png").reshape(-1, 4), axis=0)) > 100


def test_a_run_without_an_update_is_left_out_by_name(no_plots, capsys):
    for seed, updates in {1: 7, 2: 0}.items():
        write_run(f"runs/seed{seed}", [1], 100 * seed, seed=seed)
        result = Path(f"runs/seed{seed}/result.json")
        result.write_text(json.dumps(json.loads(result.read_text()) | {"updates": updates}))
    assert "| CartPole-v1 | 100.0 (1) |" in text() and "- seed2: made no update" in text()
    assert "seed2: made no update" in capsys.readouterr().out and csv_rows()[1]["status"] == "left out: made no update"
    assert math.isnan(run_folders.Record("", "", 0, Path("runs/seed2")).score)  # so no search counts it
    shutil.rmtree("runs/seed1")
    assert "0 of 0 runs have finished. The figures leave out 1 more." in text()


def test_unfinished_runs_are_marked_and_never_dropped(no_plots):
    write_run("runs/a/1", [1, 2], 30)
    write_run("runs/a/2", [10, 30], seed=2)
    write_run("runs/a/3", [], seed=3)
    write_run("runs/b/1", [4, 6], None)
    plan = {f"{x}/{n}": {"name": x, "task": "T", "seed": n} for x, n in [*itertools.product("a", [1, 2, 3, 4]), "b1"]}
    Path("runs/sweep.json").write_text(json.dumps(plan))
    assert "| T | 25.0 ± 7.07 (2 of 4) † | 5.00 (1) ‡ |" in text() and "2 of 5 runs have finished" in text()
    rows = [(row["status"], row["steps"], row["minutes"]) for row in csv_rows()]
    assert rows[:2] == [("finished", "500", "1.50"), ("unfinished", "20", "2.00")]
    assert rows[2:4] == [("unfinished", "0", "0.00"), ("not started", "0", "0.00")]


def test_runs_with_other_settings_are_not_averaged_as_seeds(no_plots):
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
    games = {"ALE/Pong-v5": [-20.7, 14.6], "ALE/Breakout-v5": [59.3, 289.7], "CartPole-v1": [500]}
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
    assert plots.smoothed(np.arange(12.0), 10)[[0, 1, 11]].tolist() == [0, 0.5, 6.5]


def test_small_scores_keep_their_digits(no_plots):
    write_run("runs/1", [0.00012345678], 0.0018)
    write_run("runs/2", [1], 0.002, seed=2)
    assert "| 0.00190 ± 0.000141 (2) |" in text() and "| 0.000123 | 0.00180 |" in text()
    assert (csv_rows()[0]["training"], csv_rows()[0]["evaluation"]) == ("0.00012345678", "0.0018")


def plan(*seeds):
    runs = {f"a/{seed}": {"name": "a", "task": "CartPole-v1", "seed": seed} for seed in seeds}
    Path("runs/sweep.json").write_text(json.dumps(runs))


def test_a_run_extended_by_hand_or_made_by_another_script_stands_apart(no_plots):
    for seed in (1, 2, 3, 4):
        write_run(f"runs/a/{seed}", [1], seed, seed=seed, total_timesteps=2000 if seed == 3 else 1000)
        Path(f"runs/a/{seed}/script.py").write_text("new" if seed == 4 else "old")
    shutil.copy("runs/a/1/config.json", "runs/a/3/config.first.json")
    plan(1, 2, 3, 4)
    assert re.search(r"\| a script=\w+ \| a \(resumed from 1000 to 2000 steps\) \| a script=\w+ \|", text())
    assert "| 1.50 ± 0.707 (2) | 3.00 (1) | 4.00 (1) |" in text()


@pytest.mark.parametrize("in_a_sweep", [False, True])
def test_a_copied_folder_is_not_another_seed(no_plots, in_a_sweep):
    write_run("runs/a/1", [1], 10)
    write_run("runs/a/2", [1], 20, seed=2)
    shutil.copytree("runs/a/1", "runs/a/1 (copy)")
    if in_a_sweep:
        plan(1, 2)
    assert "| 15.0 ± 7.07 (2) | DQN" in text() and "leave out 1 more" in text()
    assert sorted(row["status"] for row in csv_rows()) == ["finished"] * 2 + ["left out: repeats the seed of a/1"]


@pytest.mark.parametrize(("key", "values"), [("total_timesteps", [1000, 2000]), ("preset", ["fast", "reference"])])
def test_games_of_different_lengths_or_presets_are_not_pooled(no_plots, key, values):
    write_run("runs/1", [1], 14.6, "ALE/Pong-v5", **{key: values[0]})
    write_run("runs/2", [1], 59.3, "ALE/Breakout-v5", **{key: values[1]})
    name = f"| mine {key}="
    assert f"{name}{values[0]} (1 of 2 games) | 1.000 |" in text() and f"{values[1]} (1 of 2 games) | 2.000 |" in text()


def test_other_differences_between_games_are_named(no_plots):
    write_run("runs/1", [1], 14.6, "ALE/Pong-v5", gamma=0.9)
    write_run("runs/2", [1], 59.3, "ALE/Breakout-v5", gamma=0.5)
    assert "| mine (games differ in gamma) | 1.500 |" in text()
    Path("runs/2/result.json").write_text('{"steps": 300, "seconds": 9, "eval_mean": 59.3}')  # as by --target-return
    assert "| mine (games differ in gamma, steps taken) | 1.500 |" in text()
    write_run("runs/3", [1], -20.7, "ALE/Pong-v5", gamma=0.5)
    assert "| mine gamma=0.5 (games differ in steps taken) | 1.000 |" in text()


def test_runs_of_the_first_release_are_pooled_with_later_ones_under_a_mark(no_plots):
    write_run("runs/1", [1], 1, muon=False, max_grad_norm=10)
    write_run("runs/2", [1], 3, seed=2, max_grad_norm=10.0)
    Path("runs/2/script.py").touch()
    assert "| 2.00 ± 1.41 (2) ◊ |" in text()


@pytest.mark.parametrize("result", ['{"accuracy": 1}', "[]", '{"steps": 1, "seconds": 1, "eval_mean": "good"}'])
def test_a_result_that_is_none_is_named(result):
    write_run("runs/1", [1], 1)
    Path("runs/1/result.json").write_text(result)
    with pytest.raises(SystemExit, match=r"runs/1/result\.json is damaged"):
        text()


@pytest.mark.parametrize(
    "log",
    [
        "step,seconds,return,length\n10,60,1,10\n20,120,5,10",
        "\ufeffstep,seconds,return,length\r\n10,60,1,10\r\n\r\n20,120,5,10\r\n,,,\r\n \r\n",
        '"return","note","step","seconds"\n"1","slow, at first","10","60"\n"5","","20","120"\n',
        "step,seconds,return,length\n10,60,1,10\n20,120,5,10\n\0\0\0",
        "step, seconds, return, length\n20, 120, 5, 10\n10, 60, 1, 10\n",
        "step,seconds,return,length\n10,60,1,10\n20,120,5,10\n30,180,9",  # a live run is writing 99
    ],
)
def test_a_log_is_read_by_its_header(log):
    Path("episodes.csv").write_text(log, "utf-8", newline="")
    assert run_folders.read_episodes(Path()).tolist() == [[10, 60, 1], [20, 120, 5]]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("step;seconds;return\n10;60;1\n", "no column step.*commas"),
        ("step,seconds,return\n10,60,1\n20,120,1,5\n", "row 2.*cells"),
        ("step,seconds,return\n10,60\n20,120,1\n", "row 1.*cells"),
        ("step,seconds,return\nnan,60,1\n", "row 1.*NaN"),
        ("step,seconds,return\n10,60,lots\n", "row 1.*lots"),
    ],
)
def test_a_log_that_cannot_be_read_is_named_with_the_cause(log, message):
    Path("episodes.csv").write_text(log)
    with pytest.raises(SystemExit, match=f"^error: episodes.csv .*{message}"):
        run_folders.read_episodes(Path())


def test_infinite_scores_and_cut_episodes_are_marked():
    for seed, score in enumerate([14.6, math.inf, 14.6]):
        write_run(f"runs/{seed}", [0, score, -score], score, "ALE/Pong-v5", seed)
    Path("runs/2/result.json").write_text('{"steps": 500, "seconds": 9, "eval_mean": 14.6, "eval_cut": 1}')
    page = text()
    assert "| 14.6 ± 0.00 (2 of 3) § ¶ |" in page and "| mine § ¶ | 1.000 |" in page and "| none | inf |" in page


@pytest.mark.parametrize("name", ["config.json", "sweep.json"])
def test_another_programs_files_are_passed_over(no_plots, name):
    write_run("runs/1", [1], 7)
    for i, other in enumerate([b"[1]", b'{"settings": {"theme": 1}}', b'{"settings": 3}', b"// no JSON", b"\xff", b""]):
        Path(f"runs/other{i}").mkdir()
        Path(f"runs/other{i}", name).write_bytes(other)
    Path("runs/other1/episodes.csv").write_text("title,season\n")
    assert "1 of 1 runs" in text()
    Path("runs/1/config.json").write_text("{")
    with pytest.raises(SystemExit, match=r"runs/1/config\.json is damaged"):
        text()


def test_the_work_grows_linearly_with_the_runs(no_plots):
    calls = []
    for count in (40, 160):
        for seed in range(len(calls) * 40, count):
            write_run(f"runs/{seed}", [1], 1, seed=seed, gamma=seed % 4, **dict.fromkeys("abcdefghij"))
        with cProfile.Profile() as profile:
            text()
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 4.2 * calls[0]


def test_names_stay_text(figures):
    names = ["$LR_$SEED", "_base", "=1+1", "<b>*a*|[b](c)"]
    for i, name in enumerate(names):
        write_run(f"runs/{i}", [1, 2], 1, "ALE/Pong-v5", exp_name=name)
    for i, task in enumerate(["a/$x_$", "a:$x_$"]):
        write_run(f"runs/task{i}", [1, 2], 1, task, exp_name=names[0])
    page = text()
    assert r"| \$LR\_\$SEED | \_base | =1+1 | &lt;b&gt;\*a\*\|\[b\](c) |" in page and "<b>" not in page
    assert [row["name"] for row in csv_rows()][:4] == ["$LR_$SEED", "_base", "'=1+1", names[3]]
    assert [x.get_text() for x in figures[1][0].legends[0].get_texts()] == [f"{name} (n = 1)" for name in names]
    assert len(list(Path("out").glob("*.png"))) == 4


def test_seeds_that_end_together_are_one_line_and_no_tick_labels_touch(figures):
    for seed in (1, 2):
        write_run(f"runs/{seed}", [], 1, seed=seed)
        rows = "".join(f"{step},{step / 2.5e4 * seed},{seed}\n" for step in range(100, 19_800 + 99 * seed, 99))
        Path(f"runs/{seed}/episodes.csv").write_text(f"step,seconds,return\n{rows}")
    text()
    for axes in figures[0][0].axes:
        (mean,) = axes.lines
        assert set(mean.get_ydata()) == {1.5}
        boxes = [label.get_window_extent().padded(4) for label in axes.get_xticklabels()]
        assert len(boxes) > 2 and not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert mean.get_xdata()[-1] == pytest.approx(1.5 * 0.796 / 60, rel=0.01)
    Path("runs/2/result.json").unlink()
    text()
    assert [line.get_marker() for line in figures[1][0].axes[0].lines[1:]] == [".", "x"]


def test_evaluations_and_chosen_metrics_are_plotted(figures):
    write_run("runs/1", [1, 2], 3)
    Path("runs/1/evaluations.csv").write_text("step,seconds,eval_mean\n10,1,4\n20,2,8\n")
    Path("runs/1/progress.csv").write_text("step,seconds,td_loss\n10,1,nan\n20,2,0.5\n30,3,0.25\n")
    page = text(metrics=("losses/td_loss",))
    assert "(CartPole-v1_evaluations.png)" in page and "(CartPole-v1_td_loss.png)" in page
    ends = [figure.axes[0].lines[0].get_xydata()[[0, -1]].tolist() for figure, _ in figures[1:]]
    assert ends == [[[10, 4], [500, 3]], [[20, 0.5], [30, 0.25]]]
    with pytest.raises(SystemExit, match=r"no run has logged td_los; .*td_loss"):
        text(metrics=("td_los",))


def write_episodes(folder, steps, seconds_a_step=0.1):
    """The return rises evenly with the steps, alike in every run."""
    rows = "".join(f"{step},{step * seconds_a_step},{step}\n" for step in steps)
    Path(folder, "episodes.csv").write_text(f"step,seconds,return\n{rows}")


@pytest.mark.parametrize("evaluation", [1, "unfinished"])
@pytest.mark.parametrize("last", [200, 490])
def test_a_seed_that_ends_early_bends_no_line(figures, evaluation, last):
    for seed, end in enumerate([last, 500, 500]):
        write_run(f"runs/{seed}", [], evaluation if seed == 0 else 1, seed=seed)
        write_episodes(f"runs/{seed}", range(1, end + 1))
    text()
    for axes, unit in zip(figures[0][0].axes, (1, 600), strict=True):
        for line in axes.lines:
            x, y = line.get_xydata()[-100:].T
            assert y == pytest.approx(unit * x - 4.5)
        assert unit * axes.lines[0].get_xdata()[-1] == pytest.approx(last)
        ends = [round(unit * line.get_xdata()[-1]) for line in axes.lines[1:]]
        assert ends == ([] if (evaluation, last) == (1, 490) else [last, 500, 500])


def test_a_picture_explains_itself_in_three_formats_that_repeat_exactly():
    for seed in (1, 2):
        write_run(f"runs/{seed}", [1, 2 * seed], seed, "ALE/Pong-v5", seed)
    text()
    files = {path.name: path.read_bytes() for path in Path("out").glob("*.*")}
    for name, phrases in {
        "ALE_Pong-v5": ["environment steps", "minutes of training", "last 10 episodes", "minimum to maximum", "n = 2"],
        "interquartile_mean": ["human-normalised score", "95% bootstrap interval"],
    }.items():
        assert all(phrase.encode() in files[f"{name}.svg"] for phrase in phrases)
        assert files[f"{name}.pdf"].startswith(b"%PDF") and b"/Type3" not in files[f"{name}.pdf"]
    text()
    assert files == {path.name: path.read_bytes() for path in Path("out").glob("*.*")}


def test_lines_can_be_told_apart_in_grey():
    greys = sorted(np.dot(to_rgb(colour), [0.299, 0.587, 0.114]) for colour in plots.COLOURS)
    assert min(np.diff(greys)) > 0.09 and max(greys) < 0.75
    assert len({style["linestyle"] for style in plots.STYLES[:5]}) == 5
    assert len({tuple(style.values()) for style in plots.STYLES}) == len(plots.STYLES)


def test_a_games_versions_are_not_pooled(no_plots):
    scores = {"ALE/Pong-v5": -20.7, "PongNoFrameskip-v4": 14.6, "ale_py:ALE/Breakout-v5": 59.3}
    for i, (task, score) in enumerate(scores.items()):
        write_run(f"runs/{i}", [1], score, task)
    assert "| mine on v5 | 1.000 | needs more seeds | 2 | 2 |" in text()
    assert "| mine on NoFrameskip-v4 | 1.000 | needs more seeds | 1 | 1 |" in text()


def test_episodes_that_end_at_once_draw_no_stairs(figures):
    write_run("runs/1", [], 1, num_envs=4)
    write_episodes("runs/1", [end - i for end in range(400, 4001, 400) for i in (3, 2, 1, 0)])
    text()
    steps, returns = figures[0][0].axes[0].lines[0].get_xydata().T
    assert (np.diff(returns) / np.diff(steps)).max() == pytest.approx(1)
