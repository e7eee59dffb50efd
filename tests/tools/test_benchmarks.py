"""The benchmark programs run, and refuse a comparison of unequal work. No test here looks at a time."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import contest
import dqn_atari
import figures
import imageio.v3 as imageio
import numpy as np
import pomdp
import pytest
import speed
import step_tables
import step_time
import sticky
import waits
from helpers import ROOT, SCRIPTS, counter, is_speedrun, run_here, tiny_atari
from toolkit import machine, phases


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    for module in (pomdp, step_tables, machine):
        monkeypatch.setattr(module, "CORES", 1)


def test_a_lucky_evaluation_does_not_count_as_solved():
    referee, asked, scores = pomdp.Referee(bar=10, seed=1), [], iter([5, 12, 9, 11, 10])

    def mean_return(episodes, seed):
        asked.append((episodes, seed))
        return next(scores)

    assert [referee.solved(step, mean_return) for step in (1, 2, 3)] == [False, False, True]
    assert asked == [(16, 1), (16, 1), (100, 1002), (16, 1), (100, 1003)] and referee.confirmed == 10


def test_solved_and_unsolved_runs_are_both_collected(monkeypatch):
    task = pomdp.Task("--env-id toy_envs:Counter-v0 --total-timesteps 20 --threads 1", 3, 10)
    monkeypatch.setattr(pomdp, "TASKS", {"easy": task, "hard": task._replace(bar=4)})
    pomdp.solve(Path("runs"), ("easy", "hard"), seeds=(7,))
    pomdp.peer(Path("runs"), seeds=(7,), total_timesteps=256)
    pomdp.collect(Path("runs"), Path())
    rows = [(row["name"], row["solved"], row["steps"]) for row in speed.read_rows(Path("sacd_solved.csv"))]
    assert rows == [("cartpole_v_peer", "False", "256"), ("easy", "True", "10"), ("hard", "False", "20")]


def test_the_bytes_of_a_step():
    pomdp.replay(steps=1400, out=Path())
    (row,) = [row for row in speed.read_rows(Path("sacd_replay_bytes.csv")) if row["env_id"] == "DelayedCatch"]
    assert (row["observation"], float(row["step"])) == ("49", pytest.approx((49 + 9 + 8) * 70 / 69, abs=0.01))


def test_unequal_work_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "run", lambda program, flags, *x: run_here(program, f"--target-kl 1e-30 {flags}", *x))
    with pytest.raises(SystemExit, match="made 2 updates in 16 steps"):
        contest.measure("ppo", "ours", "--preset classic --device cpu", 16, untimed=16)


@pytest.mark.parametrize(("algorithm", "preset"), [x for x, case in contest.CASES.items() if case.peers and case.small])
def test_a_peer_makes_as_many_updates_as_we_do(algorithm, preset, monkeypatch):
    """test_make_gpu.py does this on Atari."""
    monkeypatch.setattr(machine, "run", run_here)
    smaller = "--hidden-sizes 8 8" + " --train-frequency 16 --gradient-steps 3" * ("dqn" in algorithm)
    found = contest.contenders(algorithm, preset, "cpu", extras=True)
    names = [name for name in found if name.startswith("SB") or name == "ours"]
    updates = {contest.measure(algorithm, name, f"{found[name]} {smaller}", 32, 32)["updates"] for name in names}
    assert len(names) >= 2 and len(updates) == 1 and min(updates) > 0


def test_every_preset_is_timed():
    presets = {name: getattr(import_module(contest.script_of(name).stem), "PRESETS", None) for name, _ in contest.CASES}
    assert list(contest.CASES) == [(name, x) for name, found in presets.items() for x in found or ["reference"]]


def test_the_ratio_is_the_median_of_each_rounds_and_other_cases_keep_their_rows(monkeypatch, capsys):
    speeds = {"SB3": iter([100, 50, 200, 1, 2]), "ours": iter([150, 200, 400, 3, 4])}
    monkeypatch.setattr(
        speed, "measure", lambda _, x, *more: {"steps_per_second": next(speeds[x]), "untimed_seconds": 1}
    )
    speed.throughput(("ppo",), ("reference",), extras=False, out=Path())
    assert "200.0 steps/s  2.00x SB3 (1.50 to 4.00)" in capsys.readouterr().out
    for _ in range(2):
        speed.throughput(("ppo",), ("reference",), rounds=1, extras=False, task="ALE/Qbert-v5", out=Path())
    rows = speed.read_rows(Path("throughput_cpu.csv"))
    assert [int(row["steps_per_second"]) for row in rows] == [100, 150, 50, 200, 200, 400, 2, 4]


def test_a_failed_contender_and_the_deadline_lose_no_result(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def measure(algorithm, name, *_):
        clock.now += 60
        return sys.exit("error: no peer") if name == "SB3" else {"steps_per_second": clock.now, "untimed_seconds": 1}

    monkeypatch.setattr(speed, "time", clock)
    monkeypatch.setattr(speed, "measure", measure)
    with pytest.raises(SystemExit, match="some runs failed"):
        speed.throughput(("ppo", "sacd"), ("reference",), extras=False, minutes=4.5, out=Path())
    rows = [(row["algorithm"], row["steps_per_second"]) for row in speed.read_rows(Path("throughput_cpu.csv"))]
    assert rows == [("ppo", "120"), ("sacd", "180"), ("ppo", "300")]
    assert "out of time for round 2 of sacd" in capsys.readouterr().out


def test_each_wait_is_timed_beside_the_peer(monkeypatch):
    monkeypatch.setattr(machine, "run", run_here)
    monkeypatch.setattr(waits, "TASKS", {"qrdqn": ["--preset classic --hidden-sizes 8"]})
    waits.main(algorithms=("qrdqn",), rounds=1, sizes=(64,), runs=2, out=Path())
    both = [(wait, name) for wait in ("start", "evaluate", "act", "save 64", "resume 64") for name in ("ours", "SB3")]
    assert {(row["wait"], row["name"]) for row in speed.read_rows(Path("waits.csv"))} == {*both, ("report 2", "ours")}


def test_a_run_that_does_not_win_is_reported_as_it_ended():
    flags = """--env-kwargs {"max_num_frames_per_episode":60} --total-timesteps 256 --eval-episodes 1 --threads 1"""
    flags += " --num-envs 2"
    speed.pong(Path(), "speedrun", seeds=(7,), flags=flags, out=Path())
    (row,) = speed.read_rows(Path("speedrun_pong.csv"))
    assert row["steps_to_18"] == ""
    assert (row["seed"], row["steps"], row["last_ten"], row["eval_mean"]) == ("7", "256", "0.0", "0.0")


def test_the_animation_keeps_the_first_frames():
    imageio.imwrite("video.mp4", np.arange(0, 250, 25, np.uint8).repeat(32 * 32 * 3).reshape(10, 32, 32, 3))
    figures.animation(Path("video.mp4"), frames=4, out=Path("out.gif"))
    assert imageio.imread("out.gif", index=None).mean((1, 2, 3)) == pytest.approx([0, 25, 50, 75], abs=12)


@pytest.fixture
def short_periods(monkeypatch):
    small = "--convs 4 8 4 --hidden-sizes 8"
    dqn = f"{small} {step_tables.SCRIPTS['dqn_atari'][1]}"
    monkeypatch.setattr(step_tables, "SCRIPTS", {"dqn_atari": (32, dqn), "ppo_atari": (32, small)})


def test_the_environments_do_not_change_the_work_that_is_timed(short_periods):
    step_tables.envs(("dqn_atari", "ppo_atari"), counts=(1, 2), rounds=1, out=Path())
    rows = [(row["num_envs"], row["updates"]) for row in speed.read_rows(Path("step_envs.csv"))]
    assert rows == [("1", "8"), ("2", "8"), ("1", "16"), ("2", "16")]


@pytest.mark.long
def test_the_profile_finds_the_kernels_that_a_script_uses(short_periods):
    step_tables.parts(("dqn_atari",), out=Path())
    (row,) = speed.read_rows(Path("step_parts.csv"))
    assert [name for name in step_tables.KERNELS if float(row[name])] == ["convolutions", "linear", "adam"]
    assert sum(float(row[phase]) for phase in ("env", "act", "learn")) == pytest.approx(100, abs=0.1)


@pytest.mark.scripts(*SCRIPTS)
@pytest.mark.parametrize("slow", phases.PHASES)
def test_time_counts_in_the_phase_that_took_it(script, monkeypatch, slow):
    """The clock moves only in one method."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    buffer = next(
        getattr(script, x) for x in ("ReplayBuffer", "FlatReplay", "SequenceReplay", "Rollout") if hasattr(script, x)
    )
    owner, name = {"env": (buffer, "add"), "act": (script.Agent, "act"), "learn": (script.Run, "record_update")}[slow]
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: setattr(clock, "now", clock.now + 1) or method(*x))
    monkeypatch.setattr(phases, "time", clock)
    flags = tiny_atari(script) if is_speedrun(script) else counter(script)
    row = phases.measure(script, shlex.split(f"{flags} --total-timesteps 44"))
    drained = (script.__name__, slow) == ("ppo_atari", "act")  # it values each rollout's last step with `act` too
    assert row[slow] > 60 if drained else (row[slow], row["step_ms"]) == (100, 250 if slow == "learn" else 1000)


@pytest.mark.once
def test_a_copy_is_timed_with_its_own_flags_and_leaves_no_run(script, capsys):
    shutil.copy(script.__file__, "my.py")
    step_time.one_script(Path("my.py"), shlex.split(f"{counter(script)} --total-timesteps 40"))
    shares = re.fullmatch(
        r"a step takes \S+ ms: environment (\d+)%, acting (\d+)%, learning (\d+)%\n", capsys.readouterr().out
    )
    assert sum(map(int, shares.groups())) == pytest.approx(100, abs=1) and not Path("runs").exists()
    for path, phrase in {"my.py": "raise --total-timesteps", "other.py": "not a file"}.items():
        with pytest.raises(SystemExit, match=phrase):
            step_time.one_script(Path(path), shlex.split(f"{counter(script)} --total-timesteps 2"))


def test_sampling_is_timed_on_full_replays():
    step_tables.replay(sizes=(200, 500), rounds=1, out=Path())
    assert [row["transitions"] for row in speed.read_rows(Path("step_replay.csv"))] == ["200", "500"]


@pytest.mark.scripts("ppo_atari")
def test_each_atari_agent_is_evaluated_with_and_without_sticky_actions(script, train, monkeypatch, capsys, spy):
    train(f"{counter(script)} --total-timesteps 4 --run-dir runs/vector")
    with pytest.raises(SystemExit, match="must hold a run on Atari"):
        sticky.main(Path("runs"))
    short = """--env-kwargs '{"max_num_frames_per_episode": 300}'"""
    train(f"{tiny_atari(script)} {short} --total-timesteps 4 --run-dir runs/pong")
    monkeypatch.setattr(machine, "run", lambda _, flags, folder: train(f"{flags} {folder}"))
    evaluations = spy(script, "evaluate")
    capsys.readouterr()
    sticky.main(Path("runs"), episodes=2)
    assert [args.sticky_actions for args, *_ in evaluations] == [0, 0.25]
    rows = [line.split(",")[1:5] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["PongNoFrameskip-v4", "1", "4", probability] for probability in ("0", "0.25")]


def test_a_win_is_dated_by_the_first_ten_games_that_average_eighteen():
    Path("dqn_pong_7").mkdir()
    Path("dqn_pong_7/result.json").write_text('{"steps": 1300, "seconds": 13, "eval_mean": 20}')
    games = [{"step": 100 * i, "seconds": i, "return": x} for i, x in enumerate([0, 17, *[18] * 9, 21, 0], 1)]
    speed.write_rows(Path("dqn_pong_7/episodes.csv"), games)
    speed.pong(Path(), "dqn", seeds=(7,), out=Path())
    (row,) = speed.read_rows(Path("dqn_pong.csv"))
    assert (row["steps_to_18"], row["seconds_to_18"], row["last_ten"]) == ("1200", "12", "16.5")


def test_the_cost_of_priorities_is_measured_on_a_full_replay(monkeypatch, spy):
    monkeypatch.setattr(speed, "measure", lambda *_: {"steps_per_second": 100})
    draws = spy(dqn_atari.PrioritizedReplay, "draw")
    speed.priorities(size=400, steps=3, out=Path())
    assert len(draws) == 3 and draws[0][0].priority.count_nonzero() == 400
    assert speed.read_rows(Path("dqn_priorities.csv"))[0]["step_ms"] == "10.0"


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark_scripts/reproduce/*.py")), ids=lambda path: path.stem)
def test_no_program_writes_over_a_committed_result_unless_told_to(path):
    functions = inspect.getmembers(import_module(path.stem), inspect.isfunction)
    defaults = [x.default for _, function in functions for x in inspect.signature(function).parameters.values()]
    assert all(x.parts[0] == "runs" for x in defaults if isinstance(x, Path))


def test_make_gpu_writes_under_runs():
    lines = subprocess.check_output(["make", "--dry-run", "gpu"], cwd=ROOT, text=True)
    assert re.findall(r"--out (\w+)/", lines) == ["runs"] * 4
