"""Sweeps on this machine, with real worker processes."""

import json
import os
import shutil
import signal
from importlib import import_module
from pathlib import Path

import pytest
import report
import sweep
from helpers import ROOT, SCRIPTS, STAND_IN, column, start_tool, wait_until
from toolkit import workers
from toolkit.job import digest, read_result
from toolkit.run_folders import read_runs


def experiment(text, seeds="[1]", script=STAND_IN):
    Path("x.toml").write_text(f"seeds = {seeds}\n[[runs]]\nname = 'a'\nscript = '{script}'\ntasks = ['T']\n{text}")
    return Path("x.toml")


def test_the_smoke_experiment_lists_every_script_and_real_runs_are_reported(monkeypatch):
    """A process takes seconds to start, so two run here. test_manual.py trains them all."""
    file = ROOT / "benchmark_scripts/experiments/smoke.toml"
    planned = list(sweep.plan(sweep.read(file, sweep.Experiment), file))
    assert sorted(run.name for run in planned) == SCRIPTS
    monkeypatch.setattr(sweep, "plan", lambda *_: [run for run in planned if run.name.startswith("ppo")])
    sweep.sweep(file, Path("out"))
    report.report(Path("out"), Path("report"))
    assert "2 of 2 runs have finished.\n" in Path("report/report.md").read_text()


def test_a_failed_run_is_named_and_the_others_go_on_and_are_not_run_twice(capsys):
    file = experiment("grid = {score = [-1, 2]}")
    for to_do in (2, 1):
        with pytest.raises(SystemExit, match=r"(?s)log: \S+a_score_-1/T/seed1.log\s+error: the score is neg.*1 of 2"):
            sweep.sweep(file, Path("out"), workers=1)
        assert f"{to_do} of 2 runs to do" in capsys.readouterr().out
    assert read_result(Path("out/a_score_2/T/seed1"))["eval_mean"] == 2.000001
    assert Path("out/a_score_2/T/seed1.log").read_text().count("$ ") == 1


def test_a_run_that_the_system_kills_is_reported_as_killed():
    Path("hungry.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    Path("x.toml").write_text("[[runs]]\nscript = 'hungry.py'\ntasks = ['T']")
    with pytest.raises(SystemExit, match="killed by SIGKILL"):
        sweep.sweep(Path("x.toml"), Path("out"))


def test_workers_have_their_own_cores_and_share_the_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr(workers, "usable_cpus", lambda: [0, 1, 2, 3, 8, 9, 10])
    places = [(place["cpus"], place["gpu"]) for place in workers.share_out(2, None)]
    assert places == [((0, 1), "4"), ((2, 3), "7"), ((8, 9), "4")]
    with pytest.raises(SystemExit, match="4 workers of 2 cores exceed the 7"):
        workers.share_out(2, 4)


def test_a_run_gets_its_workers_place(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    cpus = workers.usable_cpus()[:2]
    sweep.sweep(experiment("", seeds=list(range(len(cpus)))), Path("out"))
    results = [read_result(path) for path in sorted(Path("out").glob("a/T/seed?"))]
    expected = [([cpu], gpu, "1") for cpu, gpu in zip(cpus, "47", strict=False)]
    assert [(x["cpus"], x["gpu"], x["threads"]) for x in results] == expected


@pytest.mark.parametrize("resumed", [False, True])
def test_runs_on_one_gpu_take_their_memory_in_turn(resumed):
    """A run fails if it starts while the other is between its start and its config.json."""
    Path("slow.py").write_text(
        """
import pathlib, sys, time
folder = pathlib.Path(sys.argv[-3])
folder.mkdir(exist_ok=True)
pathlib.Path("busy").mkdir()
time.sleep(0.5)
pathlib.Path("busy").rmdir()
(folder / "new").touch()
(folder / "new").replace(folder / "config.json")
time.sleep(0.3)
(folder / "result.json").write_text("{}")
"""
    )
    jobs = [workers.Job(Path("slow.py"), digest(Path("slow.py")), [], Path(name)) for name in "ab"]
    for job in jobs if resumed else []:
        job.folder.mkdir()
        for name in ("config.json", "checkpoint.pt"):
            (job.folder / name).touch()
    workers.run_here(jobs, [{"cpus": (), "gpu": "0"}] * 2)
    assert [job.finished for job in jobs] == [True, True]


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_a_stopped_sweep_saves_and_the_same_command_resumes(number, send):
    file, run = experiment("flags = '--wait-below 1'", seeds=[1, 2]), Path("out/a/T/seed1")
    with start_tool("sweep", "x.toml --out out --workers 1") as process:
        try:
            wait_until((run / "waiting").exists)
            with pytest.raises(SystemExit, match="another command is at work in out"):
                sweep.sweep(file, Path("out"))
        finally:
            send(process.pid, number)
        assert "Traceback" not in process.communicate(timeout=60)[0] and process.returncode == 128 + number
    assert (run / "replay.pt").exists() and not Path("out/a/T/seed2").exists()
    assert "killed" not in Path("out/a/T/seed1.log").read_text()
    Path("gate").touch()
    sweep.sweep(file, Path("out"))
    assert column(run, "episodes", "step") == list(range(1, 11))
    assert "--resume" in Path("out/a/T/seed1.log").read_text() and read_result(Path("out/a/T/seed2"))


def test_a_run_killed_before_its_first_checkpoint_starts_again_and_loses_nothing():
    Path("out/a/T/seed1").mkdir(parents=True)
    Path("out/a/T/seed1/config.json").write_text("half")
    sweep.sweep(experiment(""), Path("out"))
    assert read_result(Path("out/a/T/seed1"))
    assert [path.read_text() for path in Path("out/a/T").glob(".seed1*/config.json")] == ["half"]


def test_more_seeds_extend_a_sweep_and_other_flags_are_refused():
    sweep.sweep(experiment("flags = '--score 1'"), Path("out"))
    sweep.sweep(experiment("flags = '--score 1'", seeds=[2]), Path("out"))
    with pytest.raises(SystemExit, match=r"seed1 began as `stand_in\.py --env-id T --score 1 --seed 1`"):
        sweep.sweep(experiment("flags = '--score 2'"), Path("out"))
    assert list(json.loads(Path("out/sweep.json").read_text())) == ["a/T/seed1", "a/T/seed2"]


def test_an_edited_script_is_refused_and_the_cure_works():
    shutil.copy(STAND_IN, "mine.py")
    sweep.sweep(experiment("", script="mine.py"), Path("out"))
    Path("mine.py").write_text(STAND_IN.read_text(), newline="\r\n")  # no edit
    sweep.sweep(experiment("", script="mine.py"), Path("out"))
    Path("mine.py").write_text(STAND_IN.read_text().replace("10**6", "10"))
    with pytest.raises(SystemExit, match=r"mine\.py is not the script.*`name` or --out.*out/a/T/seed1/script\.py$"):
        sweep.sweep(experiment("", [1, 2], "mine.py"), Path("out"))
    assert not Path("out/a/T/seed2").exists()
    sweep.sweep(experiment("", [1, 2], "out/a/T/seed1/script.py"), Path("out"))
    assert read_result(Path("out/a/T/seed2"))["eval_mean"] == 0.000002


def test_an_edit_during_a_sweep_starts_no_run_of_the_new_script():
    Path("mine.py").write_text(STAND_IN.read_text() + "open(__file__, 'a').write('# edited')\n")
    with pytest.raises(SystemExit, match=r"(?s)seed2.log\s+not started: \S+mine.py has changed.*1 of 2"):
        sweep.sweep(experiment("", [1, 2], "mine.py"), Path("out"), workers=1)


def test_a_copied_folder_does_not_pass_for_another_seed():
    sweep.sweep(experiment(""), Path("out"))
    shutil.copytree("out/a/T/seed1", "out/a/T/seed2")
    with pytest.raises(SystemExit, match="seed2 holds seed 1 of T"):
        sweep.sweep(experiment("", [1, 2]), Path("out"))


def test_a_folder_that_the_sweep_did_not_begin_counts_only_if_its_settings_are_the_files():
    dqn, flags = import_module("dqn_atari"), "--preset classic --total-timesteps 8 --eval-episodes 0"
    dqn.train(dqn.parse_args(f"{flags} --threads 1 --run-dir out/dqn_atari/CartPole-v1/seed1".split()))
    text = f"[[runs]]\nscript = 'dqn_atari'\ntasks = ['CartPole-v1']\nflags = '{flags}"
    Path("x.toml").write_text(f"{text} --gamma 0.5'")
    with pytest.raises(SystemExit, match="did not begin with these flags"):
        sweep.sweep(Path("x.toml"), Path("out"))
    Path("x.toml").write_text(f"{text}'")
    sweep.sweep(Path("x.toml"), Path("out"))
    assert not list(Path("out").rglob("*.log"))


def test_two_files_may_share_a_folder_and_a_part_of_it_may_be_reported():
    sweep.sweep(experiment("", [1, 2]), Path("out"))
    sweep.sweep(experiment("", [1]), Path("out"))
    Path("other.toml").write_text(Path("x.toml").read_text().replace("[1]", "[3]"))
    sweep.sweep(Path("other.toml"), Path("out"))
    for folder in ("out", "out/a/T"):
        assert [(run.name, run.seed) for run in read_runs(Path(folder)) if not run.left_out] == [("a", 1), ("a", 3)]


def test_a_seed_that_leaves_the_file_leaves_the_figures_until_it_returns():
    for seeds, count in (([1, 2], 2), ([1], 1), ([1, 2], 2)):
        sweep.sweep(experiment("", seeds), Path("out"))
        assert [run.left_out for run in read_runs(Path("out"))] == [
            "",
            "no longer in the experiment's file" * (count < 2),
        ]


@pytest.mark.parametrize(("number", "send"), [(signal.SIGKILL, os.kill), (signal.SIGHUP, os.killpg)])
def test_the_runs_of_a_killed_sweep_save_and_stop(number, send):
    experiment("flags = '--wait-below 1'")
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    with start_tool("sweep", "x.toml --out out") as process:
        signal.signal(signal.SIGHUP, previous)
        try:
            wait_until(Path("out/a/T/seed1/waiting").exists)
            send(process.pid, number)
            wait_until(Path("out/a/T/seed1/replay.pt").exists, 20)
        finally:
            Path("gate").touch()


def test_slurm_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="no sbatch"):
        sweep.sweep(experiment(""), Path("out"), slurm=True)


def test_srun_is_told_the_cores_beside_the_users_own_arguments(monkeypatch):
    Path("bin").mkdir()
    for name, text in {"squeue": "", "sbatch": 'cp "$1" submitted.sh; echo Submitted batch job 7', "srun": ""}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    text = experiment("[slurm]\nsrun_args = ['--mpi=none']").read_text()
    Path("x.toml").write_text(f"cores = 3\n{text}")
    with pytest.raises(SystemExit, match="never started"):
        sweep.sweep(Path("x.toml"), Path("out"), slurm=True)
    (srun,) = [line for line in Path("submitted.sh").read_text().splitlines() if line.startswith("srun")]
    assert " --cpus-per-task=3 --mpi=none " in srun
