"""`make gpu` is rehearsed whole, so that no minute on a card is lost to a typo."""

import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import get_args
from unittest import mock

import contest
import learning
import pytest
import speed
import torch
from helpers import ROOT, checkpoint, run_here
from toolkit import machine


def make(*words):
    """With this Python, and without installing anything. The rehearsal gets one core."""
    command = ["make", "-o", ".venv/requirements-gpu.installed", f"BIN={Path(sys.executable).parent}", *words]
    core = {max(os.sched_getaffinity(0))} if "DEVICE=cpu" in words else os.sched_getaffinity(0)
    options = {"cwd": ROOT, "text": True, "capture_output": True, "preexec_fn": lambda: os.sched_setaffinity(0, core)}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_part_of_the_rehearsal_runs_on_one_script(tmp_path):
    sizes = ["SPEED_SIZE=--steps 32 --rounds 1 --algorithms control", "LEARNING_SIZE=--minutes 0.01 --algorithms ppo"]
    make("gpu", "DEVICE=cpu", f"RESULTS={tmp_path}", "GPU_TESTS=ddpg and (same_seed or compiled)", *sizes)
    for name in ("gpu_tests", "gpu_compiled"):
        assert {row["outcome"] for row in speed.read_rows(Path(f"{name}.csv"))} == {"passed"}
    assert [row["name"] for row in speed.read_rows(Path("throughput_cpu.csv"))] == ["SB3", "ours"]
    assert [row["script"] for row in speed.read_rows(Path("pong_learning_cpu.csv"))] == ["ppo"]


@pytest.mark.long
def test_the_rehearsal_writes_every_result_and_its_runs_go_on(tmp_path, monkeypatch):
    """A process takes seconds to start, so all but one script and its peer are timed in this one."""
    make("gpu", "DEVICE=cpu", f"RESULTS={tmp_path}", "SPEED_SIZE=--steps 32 --rounds 1 --algorithms control")
    monkeypatch.setattr(machine, "run", run_here)
    monkeypatch.setattr(machine, "CORES", 1)
    command = shlex.split(make("gpu-speed", "DEVICE=cpu", "--dry-run", "--silent", "RESULTS=."))
    others = [name for name in get_args(speed.Algorithm) if name != "control"]
    speed.tyro.cli(speed.throughput, args=[*command[3:], "--algorithms", *others])
    for name, least in {"gpu_tests": 60, "gpu_compiled": 6}.items():
        rows = speed.read_rows(Path(f"{name}.csv"))
        assert len(rows) >= least and {(row["outcome"], row["hardware"]) for row in rows} == {("passed", "no GPU")}
    timed = [(row["algorithm"], row["name"]) for row in speed.read_rows(Path("throughput_cpu.csv"))]
    assert timed == [(x, name) for x in ["control", *others] for name in speed.contenders(x, "reference", "cpu", False)]
    assert [row["script"] for row in speed.read_rows(Path("pong_learning_cpu.csv"))] == ["qrdqn", "dqn", "ppo"]
    assert all(Path(f"{name}_cpu/replay.pt").exists() for name in ("qrdqn", "dqn", "ppo"))
    first = checkpoint("dqn_cpu")["counters"]["step"]
    with mock.patch("signal.signal"):
        learning.main("cpu", 0.03, ("dqn",), Path(), Path())
    assert 0 < first < checkpoint("dqn_cpu")["counters"]["step"] and Path("dqn_cpu/config.first.json").exists()


def test_the_commands_for_a_card_run_with_graphs_and_record_its_name(card, monkeypatch):
    """These are the flags that the rehearsal cannot use."""
    seen = []

    def measure(algorithm, name, flags, *_):
        args = contest.settings(algorithm, flags)
        seen.extend([(algorithm, args.device, args.cuda_graphs)] * name.startswith("ours"))
        return {"steps_per_second": 1, "untimed_seconds": 1}

    def start(name, folder, flags):
        measure(name, "ours", flags)
        return mock.MagicMock(**{"__enter__.return_value.returncode": 0})

    monkeypatch.setattr(speed, "measure", measure)
    monkeypatch.setattr(learning, "start", start)
    monkeypatch.setattr("signal.signal", mock.Mock())
    commands = [shlex.split(line) for line in make("gpu", "--dry-run", "--silent", "RESULTS=.").splitlines()]
    speed.tyro.cli(speed.throughput, args=[*commands[1][3:], "--rounds", "1"])
    speed.tyro.cli(learning.main, args=commands[2][2:])
    expected = []
    for name in get_args(speed.Algorithm):
        expected += [(name, "cuda", False), (name, "cuda", True)]
        expected += [(name, "cpu", False)] * (
            name in ("control", "ddpg", "sacd")
        )  # a card may lose with small networks
    assert seen == expected + [(name, "cuda", True) for name in ("qrdqn", "dqn", "ppo")]
    results = list(Path().glob("*_cuda.csv"))
    assert len(results) == 2 and all(speed.read_rows(x)[0]["hardware"].startswith("simulated with") for x in results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_without_a_card_it_stops_at_once_and_keeps_earlier_results(tmp_path):
    Path("gpu_tests.csv").write_text("earlier")
    with pytest.raises(AssertionError, match="finds no CUDA device"):
        make("gpu-tests", f"RESULTS={tmp_path}")
    for command in (learning.main, partial(speed.throughput, device="cuda")):
        with pytest.raises(SystemExit, match="finds no CUDA device"):
            command(out=Path())
    assert Path("gpu_tests.csv").read_text() == "earlier"
