"""Measure speed and memory beside Stable-Baselines3, sb3-contrib and SBX, and learning times, on a quiet Linux host.

python benchmark_scripts/reproduce/speed.py throughput
python benchmark_scripts/reproduce/speed.py memory
python benchmark_scripts/reproduce/speed.py priorities
python benchmark_scripts/reproduce/speed.py pong --algorithm qrdqn --runs runs/timed
"""

import importlib
import itertools
import json
import math
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import tyro

sys.path.append(str(Path(__file__).parent.parent))
from contest import CASES, Algorithm, Preset, contenders, measure, settings
from toolkit.machine import ALGOS, RESULTS, hardware, run
from toolkit.tables import Row, read_rows, write_rows

Atari = Literal["speedrun", "qrdqn", "dqn", "ppo"]
KEY = ("algorithm", "preset", "task")


def throughput(
    algorithms: tuple[Algorithm, ...] = get_args(Algorithm),
    presets: tuple[Preset, ...] = get_args(Preset),
    rounds: int = 3,
    steps: int = 2048,
    device: str = "cpu",
    extras: bool = True,
    minutes: float = math.inf,
    task: str | None = None,
    out: Path = RESULTS,
) -> None:
    """Steps a second of each script under each preset. Each round runs every contender once.

    `control` is ppo_control.py. `steps` are timed, or more of a quick script and fewer of a slow one. `extras` adds
    --compile, bf16, SBX if it is installed, and Stable-Baselines3 with our number of environments. No run starts after
    `minutes`. `task` replaces the presets' own. In the table in `out`, only the cases that are timed are replaced.
    """
    if steps <= 0 or steps % (1024 if steps > 1024 else 32) or rounds <= 0:
        sys.exit("error: --steps must be a positive multiple of 32, and above 1024 of 1024; --rounds must be positive")
    if not (cases := [case for case in CASES if case[0] in algorithms and case[1] in presets]):
        sys.exit("error: none of those scripts has one of those presets")
    deadline, machine, failed = time.monotonic() + 60 * minutes, hardware(device), False
    path, rows = out / f"throughput_{device}.csv", list[Row]()
    earlier = read_rows(path) if path.exists() else []
    for i, (algorithm, preset) in itertools.product(range(rounds), cases):
        period = 32 if preset == "reference" and algorithm != "speedrun" else 256  # it holds a burst and its warm-up
        untimed = min(1024, period * math.ceil(steps / period))
        timed = int(steps * CASES[algorithm, preset].length) if steps > 1024 else untimed
        for name, flags in contenders(algorithm, preset, device, extras).items():
            if time.monotonic() > deadline:
                print(f"out of time for round {i + 1} of {algorithm} {preset}, {name}")
                continue
            flags += f" --env-id {task}" if task else ""
            try:
                result = measure(algorithm, name, flags, timed, untimed)
            except SystemExit as error:  # the others are still worth their time
                print(error, file=sys.stderr)
                failed = True
                continue
            row = {"algorithm": algorithm, "preset": preset, "task": settings(algorithm, flags).env_id, "round": i + 1}
            row |= {"name": name} | {key: result[key] for key in ("steps_per_second", "untimed_seconds")}
            rows.append(row | {"hardware": machine})
            earlier = [old for old in earlier if any(old[key] != row[key] for key in KEY)]
            write_rows(path, earlier + rows)
    summarize(rows)
    if failed:
        sys.exit("error: some runs failed")


def summarize(rows: list[Row]) -> None:
    """Each contender's median speed, and the median and range of its rounds' ratios to the case's first."""
    cases = defaultdict[str, dict](lambda: defaultdict(dict))
    for row in rows:
        cases[" ".join(row[key] for key in KEY)][row["name"]][row["round"]] = float(row["steps_per_second"])
    for case, speeds in cases.items():
        baseline, base = next(iter(speeds.items()))
        for name, own in speeds.items():
            ratios = [x / base[i] for i, x in own.items() if i in base] or [math.nan]
            ratio = f"{statistics.median(ratios):.2f}x {baseline} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{case:40} {name:26} {statistics.median(own.values()):7.1f} steps/s  {ratio}")


def memory(
    sizes: tuple[int, ...] = (100_000, 1_000_000), peer_sizes: tuple[int, ...] = (100_000,), out: Path = RESULTS
) -> None:
    """Peak resident memory of a QR-DQN run that fills its whole replay and then learns. The peer needs 53 GiB at 1M."""
    rows = []
    for name, size in [("ours", size) for size in sizes] + [("peer", size) for size in peer_sizes]:
        flags = f"--device cpu --num-envs 8 --buffer-size {size}"
        peak = measure("qrdqn", "SB3" if name == "peer" else name, flags, 64, size + 256)["peak_gib"]
        rows.append({"name": name, "transitions": size, "peak_gib": peak})
        print(f"{name:5} {size:9} transitions  {peak:.2f} GiB", flush=True)
    write_rows(out / "qrdqn_memory.csv", rows)


def priorities(size: int = 1_000_000, steps: int = 1024, out: Path = RESULTS) -> None:
    """What `size` priorities add to a step of DQN at the reference settings."""
    step_ms = 1000 / measure("dqn", "ours", "--device cpu --buffer-size 100000", steps)["steps_per_second"]
    dqn, obs, no = importlib.import_module("dqn_atari"), np.zeros((4, 1, 1), np.uint8), np.zeros(4, bool)
    args, seconds = dqn.Args(buffer_size=size, num_envs=4), []
    for kind in (dqn.ReplayBuffer, dqn.PrioritizedReplay):  # frames of one byte: priorities never touch them
        buffer = kind(args, obs.shape[1:], torch.uint8, torch.device("cpu"))
        buffer.oldest_frame.extend([1] * (size // 4))
        buffer.rows_added = len(buffer)
        buffer.recount()
        if kind is dqn.PrioritizedReplay:
            buffer.prioritize(torch.arange(len(buffer)), torch.randn(len(buffer)))
        start = time.monotonic()
        for _ in range(steps):  # each pass stores four steps, and serves one update
            buffer.add(dqn.Transition(obs, np.zeros(4, int), np.zeros(4), obs, no, no, no))
            if kind is dqn.PrioritizedReplay:
                buffer.prioritize(buffer.draw(32, beta=0.5)[0], torch.randn(32))
        seconds.append(time.monotonic() - start)
    added_ms = 1000 * (seconds[1] - seconds[0]) / (4 * steps)
    row = {"transitions": size, "step_ms": step_ms, "added_ms": added_ms, "percent": 100 * added_ms / step_ms}
    write_rows(out / "dqn_priorities.csv", [row | {"hardware": hardware("cpu")}])
    print(f"priorities add {added_ms:.2f} ms to a step of {step_ms:.1f} ms: {row['percent']:.1f}%")


def pong(
    runs: Path,
    algorithm: Atari = "qrdqn",
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    minutes: float = 12,
    flags: str = "",
    label: str = "pong",
    out: Path = RESULTS,
) -> None:
    """Time for the speedrun, or a --preset fast, to reach a last-ten mean of 18. Each seed is stopped after `minutes`.

    The run folders go to `runs`. A seed that has one already is reported from it, and not run again.
    """
    rows, games, script = [], [], ALGOS / f"{algorithm}_atari.py"
    for seed in seeds:
        folder = runs / f"{algorithm}_{label}_{seed}"
        if not folder.exists():
            preset = "--preset fast" * (algorithm != "speedrun")
            command = f"{preset} --target-return 18 --device cpu --seed {seed} {flags} --run-dir".split()
            with subprocess.Popen([sys.executable, script, *command, folder], stdout=subprocess.DEVNULL) as process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60 * minutes)
                process.terminate()
            if process.returncode not in (0, 128 + signal.SIGTERM):
                sys.exit(f"error: seed {seed} failed")
        if (folder / "result.json").exists():
            result = json.loads((folder / "result.json").read_text())
        else:
            result = run(script, "--evaluate", str(folder))
            result["seconds"] = torch.load(folder / "checkpoint.pt")["counters"]["seconds"]
        episodes = read_rows(folder / "episodes.csv")
        games += [{"seed": seed} | episode for episode in episodes]
        scores = [float(x["return"]) for x in episodes]
        won = next((episodes[i] for i in range(9, len(scores)) if sum(scores[i - 9 : i + 1]) >= 180), {})
        row = {"seed": seed, "steps_to_18": won.get("step"), "seconds_to_18": won.get("seconds")}
        row |= {"last_ten": statistics.mean(scores[-10:] or [math.nan])}
        row |= {key: result[key] for key in ("steps", "seconds", "eval_mean")}
        rows.append(row | {"hardware": hardware("cpu")})
        print(rows[-1], flush=True)
        write_rows(out / f"{algorithm}_{label}.csv", rows)
        if games:
            write_rows(out / f"{algorithm}_{label}_games.csv", games)


if __name__ == "__main__":
    commands: dict[str, Any] = {"throughput": throughput, "memory": memory, "priorities": priorities, "pong": pong}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__, args=sys.argv[1:] or ["throughput"])
