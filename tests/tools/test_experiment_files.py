"""An experiment's file becomes the right runs, or one line that names its mistake before anything starts."""

import json
import re
import shutil
import sys
from pathlib import Path

import control_tasks
import hard_tasks
import optuna
import pytest
import sweep
import tune
from helpers import ROOT
from toolkit import experiment
from toolkit.scripts import import_script

RUNS = '[[runs]]\nscript = "dqn_atari"\ntasks = ["CartPole-v1"]\n'


def planned(path):
    return list(experiment.plan(experiment.read(path, experiment.Experiment), path))


def test_the_grid_is_every_combination():
    text = 'seeds = [3, 4]\nflags = "--gamma 0.5 --n-step 9"\n' + RUNS.replace('"]', '", "Acrobot-v1"]')
    text += 'flags = "--gamma 0.25"\ngrid = {n_step = [1, 2], dueling = [true, false], hidden-sizes = [[4, 5]]}\n'
    Path("x.toml").write_text(text + RUNS + 'name = "other/name"\nseeds = [7]')
    *runs, last = planned(Path("x.toml"))
    script = import_script(last.script)
    settings = [script.parse_args(run.flags) for run in runs]
    assert sorted((x.env_id, x.n_step, x.dueling, x.seed) for x in settings) == [
        (task, n, dueling, seed)
        for task in ("Acrobot-v1", "CartPole-v1")
        for n in (1, 2)
        for dueling in (False, True)
        for seed in (3, 4)
    ]
    assert {(x.gamma, x.hidden_sizes) for x in settings} == {(0.25, (4, 5))}
    assert runs[0].folder == "dqn_atari_n-step_1_dueling_hidden-sizes_4_5/CartPole-v1/seed3"
    assert last.folder == "other_name/CartPole-v1/seed7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_with_a_copied_script(encoding):
    Path("mine/code").mkdir(parents=True)
    shutil.copy(ROOT / "algos/dqn_atari.py", "mine/code/idea.py")
    text = "# café\n" + RUNS.replace('"dqn_atari"', r"'code\idea.py'") + 'flags = """\n--gamma\xa00.5\n--dueling"""\n'
    Path("mine/x.toml").write_text(text, encoding, newline="\r\n")
    (run,) = planned(Path("mine/x.toml"))
    assert run.script == Path("mine/code/idea.py").resolve()
    assert " ".join(run.flags) == "--env-id CartPole-v1 --gamma 0.5 --dueling --seed 1"


SEARCH = """script = "dqn_atari"
task = "CartPole-v1"
flags = "--preset classic --gamma 0.5"
[space]
"n-step" = [1, 2]
precision = ["fp32"]
"""


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(" ", "\xa0"),
        lambda text: re.sub(r'(\w)"', '\\1\xa0"', text),
        lambda text: re.sub(r"(\w) ", "\\1\u200b\u202f", text),
        lambda text: text.replace("\n", "\r"),
    ],
    ids=["no-break spaces", "one after each name", "invisible marks", "old Mac line ends"],
)
def test_a_pasted_file_reads_as_it_looks(save):
    def flags(path):
        trial = optuna.trial.FixedTrial({"n-step": "2", "precision": json.dumps(search(path).space["precision"][0])})
        return search(path).script, tune.suggest(search(path), trial)

    def search(path):
        return experiment.read(Path(path), tune.Search)

    sweep_text = RUNS + 'name = "mine"\nflags = "--gamma 0.5"\ngrid = { "precision" = ["fp32"] }\n'
    for name, text in {"search": SEARCH, "sweep": sweep_text}.items():
        Path(f"{name}.toml").write_text(text)
        Path(f"pasted_{name}.toml").write_text(save(text), "utf-8")
    assert flags("pasted_search.toml") == flags("search.toml")
    assert planned(Path("pasted_sweep.toml")) == planned(Path("sweep.toml"))


@pytest.mark.parametrize("environments", ["", "def Environments(args, protocol, seeds): 1 / 0"])
def test_a_copy_that_makes_its_environments_otherwise_has_only_its_flags_checked(environments):
    source = f"def parse_args(argv): assert '--wrong' not in argv\n{environments}\nif __name__ == '__main__': 1 / 0\n"
    Path("mine.py").write_text(source)
    Path("x.toml").write_text(text := RUNS.replace("dqn_atari", "mine.py"))
    assert len(planned(Path("x.toml"))) == 1
    Path("x.toml").write_text(text + "flags = '--wrong'")
    with pytest.raises(SystemExit, match="runs #1"):
        planned(Path("x.toml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "runs: Field required"),
        ("seeds = [1\n" + RUNS, "line 2"),
        ("seed = 1\n" + RUNS, "seed: unknown key"),
        ("seeds = []\n" + RUNS, "seeds: .*at least 1"),
        ("seeds = [1, 1]\n" + RUNS, "repeats dqn_atari/CartPole-v1/seed1"),
        ("seeds = [1, -1]\n" + RUNS, "refuses these flags"),
        ("cores = 10000\n" + RUNS, "10000 cores exceed"),
        ("[slurm]\npartion = 'a'\n" + RUNS, "cannot set partion; .*partition"),
        ("[slurm]\ntime = '1:00:00'\n" + RUNS, "whole number of minutes"),
        (RUNS + RUNS + "task = 'x'", "runs #2 task: unknown key"),
        (RUNS + RUNS, "runs #2 repeats"),
        (RUNS.replace("dqn_atari", "dqn"), "no script dqn; .*dqn_atari"),
        (RUNS.replace("CartPole", "CartPool"), "runs #1, on CartPool-v1: .*CartPole"),
        (RUNS.replace("CartPole", "Pendulum"), "runs #1, on Pendulum-v1: .*Discrete"),
        (RUNS + "flags = '--gama 0.9'", "--gama"),
        (RUNS + "flags = '--run_dir=x'", "leave out --run-dir"),
        (RUNS + "flags = '--env-kwargs \"{'", "No closing quotation"),
        (RUNS + "grid = {seed = [1, 2]}", "leave out --seed"),
        (RUNS + "grid = {gamma = [0.9, 1.1]}", "refuses these flags: .*--gamma 1.1"),
        (RUNS + "grid = {gamma = 0.9}", "grid gamma: .*list"),
        ("# café\n" + RUNS, "save it as UTF-8"),
        (RUNS + "name = \u201cmine\u201d", "line 4.*quotation marks must be straight"),
        (RUNS + "flags = '--priority-beta 1'", "--priority-beta has no effect without --prioritized"),
    ],
)
def test_a_mistake_is_reported_before_anything_starts(text, message):
    Path("x.toml").write_text(text, "cp1252" if "é" in text else "utf-8")
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        sweep.sweep(Path("x.toml"), Path("out"))
    assert not Path("out").exists() and not Path("runs").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark_scripts/experiments/*.toml")), ids=lambda x: x.name)
def test_the_scripts_accept_each_shipped_experiment(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # some name a task by its path from the top of a clone
    # A second import, by that path, would register other classes over those that the tests watch.
    for module in (control_tasks, hard_tasks):
        monkeypatch.setitem(sys.modules, f"tests.{module.__name__}", module)
    assert planned(path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark_scripts/searches/*.toml")), ids=lambda x: x.name)
def test_the_scripts_accept_each_shipped_search(path, spy):
    search, checked = experiment.read(path, tune.Search), spy(tune, "command_line")
    tune.check(search, experiment.find_script(search.script, path), path)
    assert len(checked) >= 2
