"""Searches with a real Optuna study and real worker processes."""

import json
import os
import shutil
import signal
from pathlib import Path

import optuna
import pytest
import tune
from helpers import STAND_IN, start_tool, wait_until


def search(space, trials, flags="", script=STAND_IN, task="T"):
    text = f"script = '{script}'\ntask = '{task}'\nflags = '{flags}'\ntrials = {trials}\nseeds = [7, 8]\n"
    Path("x.toml").write_text(f"{text}[space]\n{space}")
    return Path("x.toml")


def study():
    return optuna.load_study(study_name="search", storage="sqlite:///out/study.db")


def test_a_poor_trial_is_pruned_and_the_best_is_checked_on_fresh_seeds(capsys):
    file = search("score = {low = -1.0, high = 9.0}", trials=6, flags="--wait-below 2")
    Path("out").mkdir()
    fresh = tune.open_study(tune.read(file, tune.Search), Path("out"))
    for score in (5, 8, -1, 6, 7, 1):  # the last would wait for ever
        fresh.enqueue_trial({"score": score})
    tune.tune(file, Path("out"), workers=1)
    assert [trial.state.name for trial in study().trials] == [*["COMPLETE"] * 2, "FAIL", *["COMPLETE"] * 2, "PRUNED"]
    assert study().trials[0].intermediate_values == dict.fromkeys(range(9), 5)
    assert not Path("out/trials/run5/replay.pt").exists()
    best = json.loads(Path("out/best.json").read_text())
    assert (best["search_score"], best["fresh_scores"]) == (8.001001, {"7": 8.000007, "8": 8.000008})
    out = capsys.readouterr().out
    assert f"python {STAND_IN} --env-id T --wait-below 2 --score 8.0\n" in out and "trials/run2.log" in out


def test_a_search_survives_a_restart_and_resumes_its_trial():
    file = search("score = {low = 1, high = 1000}", trials=2, flags="--wait-below 2000")
    with start_tool("tune", "x.toml --out out --workers 1") as process:
        try:
            wait_until(Path("out/trials/run0/waiting").exists)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0] and process.returncode == 130
    Path("gate").touch()
    tune.tune(file, Path("out"), workers=1)
    cut, resumed, second = study().trials
    assert resumed.params == cut.params != second.params and resumed.value == cut.params["score"] + 0.001
    assert "--resume" in Path("out/trials/run0.log").read_text()
    with pytest.raises(SystemExit, match="another script, task, flags or space"):
        tune.tune(search("score = {low = 1, high = 5}", trials=2), Path("out"))


def test_an_edit_during_a_search_uses_up_no_trial():
    Path("mine.py").write_text(
        source := STAND_IN.read_text() + "Path('gate').exists() or open(__file__, 'a').write('#')"
    )
    with pytest.raises(SystemExit, match=r"mine\.py has changed"):
        tune.tune(search("score = [1]", trials=3, script="mine.py"), Path("out"), workers=1)
    Path("mine.py").write_text(source)
    Path("gate").touch()
    tune.tune(Path("x.toml"), Path("out"), workers=1)
    assert [trial.state.name for trial in study().trials] == ["COMPLETE"] * 3


@pytest.mark.parametrize("out", ["lr?1", "a%20b#c"])
def test_the_study_stays_in_its_folder_and_refuses_an_edited_script(out):
    shutil.copy(STAND_IN, "mine.py")
    tune.tune(search("score = [1]", trials=1, script="mine.py"), Path(out))
    assert sorted(os.listdir()) == sorted([out, "mine.py", "x.toml"]) and Path(out, "study.db").stat().st_size
    Path("mine.py").write_text(STAND_IN.read_text() + "# edited")
    with pytest.raises(SystemExit, match=r"mine\.py is not the script.*another --out"):
        tune.tune(search("score = [1]", trials=2, script="mine.py"), Path(out))
    tune.tune(search("score = [1]", trials=2, script=f"{out}/trials/run0/script.py"), Path(out))
    assert sorted(path.name for path in Path(out).glob("trials/*.log")) == ["run0.log", "run1.log"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("gamma = {low = 0.9, high = 0.5}", "gamma range: .*low must be below high"),
        ("gamma = {low = 0, high = 0.5, log = true}", "above 0 for log"),
        ("n-steps = [1, 2]", "--n-steps"),
        ("", "space: .*at least 1"),
    ],
)
def test_a_mistake_is_reported_before_anything_starts(space, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        tune.tune(search(space, 1, script="dqn_atari", task="CartPole-v1"), Path("out"))
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("space", "flag", "cause"),
    [
        ("gamma = {low = 0.9, high = 1.5}", "--gamma 1.5", "1.5 is not between 0 and 1"),
        ("n-step = [1, 2, 0]", "--n-step 0", "0 is not a whole number above 0"),
    ],
)
def test_a_value_that_the_script_refuses_is_named_with_its_cause(space, flag, cause, capsys):
    with pytest.raises(SystemExit, match=f"^error: .*refuses these flags: .*{flag}$"):
        tune.tune(search(space, 1, script="dqn_atari", task="CartPole-v1"), Path("out"))
    assert cause in capsys.readouterr().err and not Path("out").exists()
