"""Sweeps on this machine, with real worker processes."""

import json
import os
import signal
from pathlib import Path

import pytest
import report
import sweep
import workers
from helpers import ROOT, SCRIPTS, STAND_IN, column, start_tool, wait_until
from job import read_result


def experiment(text, seeds="[1]"):
    Path("x.toml").write_text(f"seeds = {seeds}\n[[runs]]\nname = 'a'\nscript = '{STAND_IN}'\ntasks = ['T']\n{text}")
    return Path("x.toml")


def test_the_smoke_experiment_trains_every_script_and_is_reported():
    sweep.sweep(ROOT / "benchmark_scripts/experiments/smoke.toml", Path("out"))
    updates = {path.parts[1]: read_result(path)["updates"] for path in Path("out").glob("*/*/seed1")}
    assert sorted(updates) == SCRIPTS and min(updates.values()) > 0
    report.report(Path("out"), Path("report"))
    assert "6 of 6 runs have finished" in Path("report/report.md").read_text()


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


def test_slurm_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="no sbatch"):
        sweep.sweep(experiment(""), Path("out"), slurm=True)
