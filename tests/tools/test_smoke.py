"""smoke.py passes our scripts and fails planted faults. smoke_trials.py does all of both, and takes half an hour."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import smoke
import smoke_trials
from edits import edited
from helpers import ROOT, SCRIPTS
from toolkit import probes, scripts, subject


def check(source, only, capsys, flags="", name="my.py"):
    """Whether the copy passed, and what was printed."""
    Path(name).write_text(source)
    return smoke.smoke(Path(name), flags, 1, tuple(only.split())), capsys.readouterr().out


def fault(name, script):
    (source,) = [source for *key, source in smoke_trials.copies("fault") if key == [name, script]]
    return source


def best_options(task, gamma, bootstraps=("truncated",), next_value=max):
    """By value iteration. An early end of a kind that does not bootstrap keeps 15% of what follows."""
    value = dict.fromkeys([*task.moves, "end"], 0)
    for _ in task.moves:
        kept = dict.fromkeys(task.moves, 1) | {"fork": 0.15 if task.early not in ("", *bootstraps) else 1}
        q = {state: [r + gamma * kept[state] * value[then] for r, then in task.moves[state]] for state in task.moves}
        value |= {state: next_value(values) for state, values in q.items()}
    return {state: q[state].index(max(q[state])) for state in task.right}


@pytest.mark.parametrize("name", [name for name, task in probes.TASKS.items() if task.right])
def test_a_probes_right_options_are_its_best(name):
    for gamma in [0.3] if name == "Discount" else [0.8, 0.99]:
        assert best_options(probes.TASKS[name], gamma) == probes.TASKS[name].right


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("Credit", {"next_value": lambda values: sum(values) / 2}),
        ("Discount", {}),
        ("TimeLimit", {"bootstraps": ()}),
        ("TrueEnd", {"bootstraps": ("terminated",)}),
    ],
)
def test_a_mistake_makes_the_other_option_best(name, mistake):
    assert best_options(probes.TASKS[name], 0.99, **mistake)[state := probes.TASKS[name].starts[0]] == (
        1 - probes.TASKS[name].right[state]
    )


def test_a_box_is_shared_out_among_the_options():
    env, rewards = gym.make("toolkit.probes:Action-Box-v0"), []
    for action in (2, 2.5, 4, 5.5, 6):
        env.reset(seed=0)
        rewards.append(env.step([action])[1])
    assert rewards == [-2.5, -2, -0.5, 1, 0.5]


@pytest.mark.parametrize("kind", ["fault", "honest"])
def test_each_edit_fits_and_is_known_as_a_copy_of_its_script(kind):
    for _, script, source in smoke_trials.copies(kind):
        compile(source, script, "exec")
        Path("my.py").write_text(source)
        assert subject.ancestor(Path("my.py")) == script


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "ddpg_continuous"])
def test_each_script_learns_its_hardest_kind_of_probe(name, capsys):
    """test_guide.py makes every check on a copy of DDPG."""
    only = {"dqn_atari": "credit", "ppo_control": "discrete", "sacd_rnn_pomdp": "memory"}.get(name, "image")
    passed, printed = check(edited(name, []), only, capsys)
    assert passed and "2 passed, 0 failed, 0 skipped" in printed


@pytest.mark.parametrize(
    ("name", "script", "failing"),
    [
        ("bootstrapping at a true end", "dqn_atari", "true-end"),
        ("a target that is the online network", "dqn_atari", "target"),
        ("no noise", "ddpg_continuous", "exploration"),
        ("unseeded noise", "ddpg_continuous", "seed"),
        ("a clipped score in the log", "speedrun_atari", "scores"),
        ("an optimiser that is not restored", "ppo_atari", "resume"),
    ],
)
def test_a_fault_fails_its_check(name, script, failing, capsys):
    passed, printed = check(fault(name, script), failing, capsys)
    assert not passed and re.findall(r"FAIL (\S+)", printed) == [failing] and "no error" not in printed


def test_a_failure_explains_itself_and_gives_commands_that_work(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(ROOT / "benchmark_scripts/smoke.py")])
    Path("my folder").mkdir()
    Path("my folder/beside.py").write_text("CAP = 1")
    source = edited(
        "ddpg_continuous", [("self.scores + reward", "self.scores + reward.clip(max=import_module('beside').CAP)")]
    )
    _, printed = check(source, "scores", capsys, "--hidden-sizes 8", name="my folder/$my.py")
    details = dict(re.findall(r"(?m)^  ([a-z ]+): +(.*)", printed))
    assert (details["expected"], details["got"]) == ("21 for each episode that pays 4, 7 and 10", "returns of 3")
    assert "clipped" in details["look at"] and len(list(Path().rglob("*"))) == 3
    again = subprocess.run(shlex.split(details["repeat"]), capture_output=True, text=True)
    assert again.returncode == 1 and "returns of 3" in again.stdout and "--hidden-sizes 8" in again.stdout
    assert '"eval_mean": 3.0' in subprocess.check_output(details["its run"], shell=True, text=True)


@pytest.mark.parametrize(
    ("old", "new", "got"),
    [
        ("batch.next_obs)", "batch.next)", r"AttributeError: .*\n.*my.py:\d+: .*\n.*my.py:\d+: next_obs = "),
        ("\n    main()", "\n    pass", "no result.json"),
        ("def learn(", "def learn((", r"SyntaxError: .*my.py, line \d+"),
        ("    envs = Environments(args)\n    agent", "    os._exit(9)\n    agent", "exit status 9"),
        ("    envs = Environments(args)\n    agent", "    time.sleep(99)\n    agent", "no end after"),
    ],
)
def test_a_copy_that_does_not_run_fails_once_with_the_cause(old, new, got, capsys, monkeypatch):
    if "sleep" in new:
        scripts.apart(print, Path())  # so that the time does not count the libraries' import
        monkeypatch.setattr(scripts, "SECONDS", 2)
    passed, printed = check(edited("ddpg_continuous", [(old, new)]), "", capsys)
    assert not passed and re.search(got, printed) and "0 passed, 1 failed, 13 skipped" in printed


def test_flags_that_a_copy_lacks_or_refuses_are_left_out(capsys):
    changes = [("alpha: Amount | None = None", "alpha: Amount | None = 0.1"), ('"none"] = "lstm"', '"none"] = "none"')]
    passed, printed = check(edited("sacd_rnn_pomdp", changes).replace("gamma", "decay"), "discount memory", capsys)
    assert passed and "it has no --gamma" in printed and "it has no --memory" in printed
    passed, printed = check(edited("ddpg_continuous", []), "start", capsys, "--no-such-flag")
    assert not passed and "--no-such-flag" in printed.partition("got:")[2].partition("look at")[0]


def test_what_is_no_copy_is_refused_and_not_run():
    Path("other.py").write_text("open('ran', 'w')")
    for words, phrase in {"gone.py": "not a file", "other.py": "not a copy", "--only sede": "no check sede"}.items():
        with pytest.raises(SystemExit, match=phrase):
            smoke.tyro.cli(smoke.main, args=words.split())
    assert not Path("ran").exists()


def test_without_a_script_all_of_ours_are_checked_though_one_fails(monkeypatch):
    seen = []
    monkeypatch.setattr(smoke, "smoke", lambda script, *_: seen.append(script.resolve()) or len(seen) > 1)
    with pytest.raises(SystemExit, match="1"):
        smoke.main()
    assert sorted(seen) == [ROOT / f"algos/{name}.py" for name in SCRIPTS]
